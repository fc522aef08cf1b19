! The functions of torchrig/c_api.h as they are, which that header describes. Strings must end in
! c_null_char. Programs use the module torchrig, which is built on this one.
module torchrig_c
  use, intrinsic :: iso_c_binding
  implicit none

  integer(c_int32_t), parameter :: TORCHRIG_OK = 0, TORCHRIG_ERROR_USAGE = 1, TORCHRIG_ERROR_FILE = 2, &
    TORCHRIG_ERROR_NEWER_FORMAT = 3, TORCHRIG_ERROR_SYSTEM = 4, TORCHRIG_ERROR_COMMUNICATION = 5, &
    TORCHRIG_ERROR_DRIFT = 6
  integer(c_int32_t), parameter :: TORCHRIG_FLOAT32 = 1, TORCHRIG_FLOAT64 = 2, TORCHRIG_INT32 = 7, &
    TORCHRIG_INT64 = 8
  integer(c_int32_t), parameter :: TORCHRIG_RECORD = 1, TORCHRIG_ADDRESS_SIZE = 272

  type, bind(c) :: c_tensor_info
    type(c_ptr) :: data
    integer(c_int32_t) :: dtype, ndim
    type(c_ptr) :: sizes, strides
  end type

  type, bind(c) :: c_signature
    integer(c_size_t) :: input_count
    type(c_ptr) :: inputs
    integer(c_size_t) :: output_count
    type(c_ptr) :: outputs, text
  end type

  abstract interface
    integer(c_int32_t) function on_handle(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function

    integer(c_int32_t) function on_switch(handle, is_on) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int32_t), value :: is_on
    end function

    integer(c_int32_t) function on_path(handle, path) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int32_t) function gives_part(handle, part) bind(c)
      import
      type(c_ptr), value :: handle
      type(c_ptr), intent(out) :: part
    end function

    integer(c_int32_t) function gives_named(handle, name, part) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), intent(out) :: part
    end function
  end interface

  procedure(on_handle), bind(c, name="torchrig_tensor_free") :: c_tensor_free
  procedure(on_handle), bind(c, name="torchrig_model_freeze") :: c_model_freeze
  procedure(on_handle), bind(c, name="torchrig_model_free") :: c_model_free
  procedure(on_handle), bind(c, name="torchrig_optimizer_zero_grad") :: c_optimizer_zero_grad
  procedure(on_handle), bind(c, name="torchrig_optimizer_step") :: c_optimizer_step
  procedure(on_handle), bind(c, name="torchrig_optimizer_free") :: c_optimizer_free
  procedure(on_handle), bind(c, name="torchrig_checkpoints_free") :: c_checkpoints_free
  procedure(on_handle), bind(c, name="torchrig_world_free") :: c_world_free
  procedure(on_switch), bind(c, name="torchrig_model_set_training") :: c_model_set_training
  procedure(on_switch), bind(c, name="torchrig_tensor_set_requires_grad") :: c_tensor_set_requires_grad
  procedure(on_path), bind(c, name="torchrig_model_save") :: c_model_save
  procedure(on_path), bind(c, name="torchrig_model_load_weights") :: c_model_load_weights
  procedure(gives_part), bind(c, name="torchrig_tensor_describe") :: c_tensor_describe
  procedure(gives_part), bind(c, name="torchrig_tensor_grad") :: c_tensor_grad
  procedure(gives_named), bind(c, name="torchrig_model_signature") :: c_model_signature
  procedure(gives_named), bind(c, name="torchrig_model_weight") :: c_model_weight

  interface
    type(c_ptr) function c_last_error() bind(c, name="torchrig_last_error")
      import
    end function

    integer(c_int32_t) function c_set_num_threads(count) bind(c, name="torchrig_set_num_threads")
      import
      integer(c_int32_t), value :: count
    end function

    integer(c_int32_t) function c_manual_seed(seed) bind(c, name="torchrig_manual_seed")
      import
      integer(c_int64_t), value :: seed
    end function

    integer(c_int32_t) function c_tensor_from_memory(data, dtype, ndim, sizes, strides, tensor) &
        bind(c, name="torchrig_tensor_from_memory")
      import
      type(c_ptr), value :: data
      integer(c_int32_t), value :: dtype, ndim
      integer(c_int64_t), intent(in) :: sizes(*), strides(*)
      type(c_ptr), intent(out) :: tensor
    end function

    integer(c_int32_t) function c_tensor_item(tensor, value) bind(c, name="torchrig_tensor_item")
      import
      type(c_ptr), value :: tensor
      real(c_double), intent(out) :: value
    end function

    integer(c_int32_t) function c_tensor_copy(to, from) bind(c, name="torchrig_tensor_copy")
      import
      type(c_ptr), value :: to, from
    end function

    integer(c_int32_t) function c_model_load(path, options, model) bind(c, name="torchrig_model_load")
      import
      character(kind=c_char), intent(in) :: path(*), options(*)
      type(c_ptr), intent(out) :: model
    end function

    integer(c_int32_t) function c_model_call(model, method, inputs, input_count, outputs, output_count, flags) &
        bind(c, name="torchrig_model_call")
      import
      type(c_ptr), value :: model
      character(kind=c_char), intent(in) :: method(*)
      type(c_ptr), intent(in) :: inputs(*)
      type(c_ptr), intent(out) :: outputs(*)
      integer(c_size_t), value :: input_count, output_count
      integer(c_int32_t), value :: flags
    end function

    integer(c_int32_t) function c_loss(name, output, target, loss) bind(c, name="torchrig_loss")
      import
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), value :: output, target
      type(c_ptr), intent(out) :: loss
    end function

    integer(c_int32_t) function c_backward(outputs, output_gradients, count) bind(c, name="torchrig_backward")
      import
      type(c_ptr), intent(in) :: outputs(*), output_gradients(*)
      integer(c_size_t), value :: count
    end function

    integer(c_int32_t) function c_gradients(output, output_gradient, inputs, gradients, count, flags) &
        bind(c, name="torchrig_gradients")
      import
      type(c_ptr), value :: output, output_gradient
      type(c_ptr), intent(in) :: inputs(*)
      type(c_ptr), intent(out) :: gradients(*)
      integer(c_size_t), value :: count
      integer(c_int32_t), value :: flags
    end function

    integer(c_int32_t) function c_optimizer_create(model, name, options, optimizer) &
        bind(c, name="torchrig_optimizer_create")
      import
      type(c_ptr), value :: model
      character(kind=c_char), intent(in) :: name(*), options(*)
      type(c_ptr), intent(out) :: optimizer
    end function

    integer(c_int32_t) function c_optimizer_set_lr(optimizer, lr) bind(c, name="torchrig_optimizer_set_lr")
      import
      type(c_ptr), value :: optimizer
      real(c_double), value :: lr
    end function

    integer(c_int32_t) function c_checkpoints_open(folder, model, optimizer, options, checkpoints) &
        bind(c, name="torchrig_checkpoints_open")
      import
      character(kind=c_char), intent(in) :: folder(*), options(*)
      type(c_ptr), value :: model, optimizer
      type(c_ptr), intent(out) :: checkpoints
    end function

    integer(c_int32_t) function c_checkpoints_track(checkpoints, name, tensor) &
        bind(c, name="torchrig_checkpoints_track")
      import
      type(c_ptr), value :: checkpoints, tensor
      character(kind=c_char), intent(in) :: name(*)
    end function

    integer(c_int32_t) function c_checkpoints_save(checkpoints, step) bind(c, name="torchrig_checkpoints_save")
      import
      type(c_ptr), value :: checkpoints
      integer(c_int64_t), value :: step
    end function

    integer(c_int32_t) function c_checkpoints_resume(checkpoints, step) &
        bind(c, name="torchrig_checkpoints_resume")
      import
      type(c_ptr), value :: checkpoints
      integer(c_int64_t), intent(out) :: step
    end function

    integer(c_int32_t) function c_world_create(options, world) bind(c, name="torchrig_world_create")
      import
      character(kind=c_char), intent(in) :: options(*)
      type(c_ptr), intent(out) :: world
    end function

    integer(c_int32_t) function c_world_listen(host, address, address_size) bind(c, name="torchrig_world_listen")
      import
      character(kind=c_char), intent(in) :: host(*)
      character(kind=c_char), intent(out) :: address(*)
      integer(c_size_t), value :: address_size
    end function

    integer(c_int32_t) function c_world_join(address, rank, size, options, world) &
        bind(c, name="torchrig_world_join")
      import
      character(kind=c_char), intent(in) :: address(*), options(*)
      integer(c_int32_t), value :: rank, size
      type(c_ptr), intent(out) :: world
    end function

    integer(c_int32_t) function c_world_rank(world, rank, size) bind(c, name="torchrig_world_rank")
      import
      type(c_ptr), value :: world
      integer(c_int32_t), intent(out) :: rank, size
    end function

    integer(c_int32_t) function c_model_distribute(model, world, options) &
        bind(c, name="torchrig_model_distribute")
      import
      type(c_ptr), value :: model, world
      character(kind=c_char), intent(in) :: options(*)
    end function

    integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface
end module
