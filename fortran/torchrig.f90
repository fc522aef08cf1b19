! torchrig for Fortran 2018. Each subroutine is the function of that name in torchrig/c_api.h.
!
! A failure in the library stops the program with its message, unless `stat` is given. Then
! torchrig_last_error gives the message. A subroutine that gives a handle frees the one that the
! variable had, so a loop leaks nothing. Assigning a handle makes no second owner: free only one.
module torchrig
  use torchrig_c
  implicit none
  private

  public :: TORCHRIG_OK, TORCHRIG_ERROR_USAGE, TORCHRIG_ERROR_FILE, TORCHRIG_ERROR_NEWER_FORMAT, &
    TORCHRIG_ERROR_SYSTEM, TORCHRIG_ERROR_COMMUNICATION, TORCHRIG_ERROR_DRIFT, TORCHRIG_ADDRESS_SIZE
  public :: torchrig_last_error, torchrig_tensor_from_array, torchrig_free, torchrig_set_num_threads, &
    torchrig_manual_seed, torchrig_tensor_sizes, torchrig_tensor_item, torchrig_tensor_copy, &
    torchrig_model_load, torchrig_model_signature, torchrig_model_set_training, torchrig_model_freeze, &
    torchrig_model_call, torchrig_model_weight, torchrig_model_save, torchrig_model_load_weights, &
    torchrig_tensor_set_requires_grad, torchrig_tensor_grad, torchrig_loss, torchrig_backward, &
    torchrig_gradients, torchrig_optimizer_create, torchrig_optimizer_zero_grad, &
    torchrig_optimizer_step, torchrig_optimizer_set_lr, torchrig_checkpoints_open, &
    torchrig_checkpoints_track, torchrig_checkpoints_save, torchrig_checkpoints_resume, &
    torchrig_world_create, torchrig_world_listen, torchrig_world_join, torchrig_world_rank, &
    torchrig_model_distribute

  integer(c_int), parameter, public :: TORCHRIG_IN_ORDER = 0, TORCHRIG_REVERSED = 1

  type, bind(c), public :: torchrig_tensor
    type(c_ptr) :: handle = c_null_ptr
  end type
  type, public :: torchrig_model
    type(c_ptr) :: handle = c_null_ptr
  end type
  type, public :: torchrig_optimizer
    type(c_ptr) :: handle = c_null_ptr
  end type
  type, public :: torchrig_checkpoints
    type(c_ptr) :: handle = c_null_ptr
  end type
  type, public :: torchrig_world
    type(c_ptr) :: handle = c_null_ptr
  end type

  ! A tensor on the memory of a scalar, an array or a section, which must be a target or a pointer.
  ! array(i, j) is Python's tensor[i - 1, j - 1], or with axes=TORCHRIG_REVERSED its
  ! tensor[j - 1, i - 1].
  interface torchrig_tensor_from_array
    module procedure from_real32, from_real64, from_int32, from_int64
  end interface

  interface torchrig_free
    module procedure free_tensor, free_model, free_optimizer, free_checkpoints, free_world
  end interface

contains

  subroutine torchrig_last_error(message)
    character(:), allocatable, intent(out) :: message
    call from_c(c_last_error(), message)
  end subroutine

  subroutine torchrig_set_num_threads(count, stat)
    integer, intent(in) :: count
    integer, intent(out), optional :: stat
    call check(c_set_num_threads(int(count, c_int32_t)), stat)
  end subroutine

  subroutine torchrig_manual_seed(seed, stat)
    integer, intent(in) :: seed
    integer, intent(out), optional :: stat
    call check(c_manual_seed(int(seed, c_int64_t)), stat)
  end subroutine

  ! Only to a bind(c) subroutine does gfortran describe a component of an array, as in atoms%x, rightly.
  subroutine from_real32(array, tensor, axes, stat) bind(c, name="")
    real(c_float), pointer, intent(in) :: array(..)
    integer(c_int32_t), parameter :: dtype = TORCHRIG_FLOAT32
    include "torchrig_view.inc"
  end subroutine

  subroutine from_real64(array, tensor, axes, stat) bind(c, name="")
    real(c_double), pointer, intent(in) :: array(..)
    integer(c_int32_t), parameter :: dtype = TORCHRIG_FLOAT64
    include "torchrig_view.inc"
  end subroutine

  subroutine from_int32(array, tensor, axes, stat) bind(c, name="")
    integer(c_int32_t), pointer, intent(in) :: array(..)
    integer(c_int32_t), parameter :: dtype = TORCHRIG_INT32
    include "torchrig_view.inc"
  end subroutine

  subroutine from_int64(array, tensor, axes, stat) bind(c, name="")
    integer(c_int64_t), pointer, intent(in) :: array(..)
    integer(c_int32_t), parameter :: dtype = TORCHRIG_INT64
    include "torchrig_view.inc"
  end subroutine

  subroutine make_view(first, next, sizes, element_bytes, dtype, tensor, axes, stat)
    type(c_ptr), intent(in) :: first, next(:)
    integer(c_int64_t), intent(in) :: sizes(:)
    integer, intent(in) :: element_bytes
    integer(c_int32_t), intent(in) :: dtype
    type(torchrig_tensor), intent(inout) :: tensor
    integer(c_int), intent(in), optional :: axes
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: strides(size(sizes)), bytes
    integer :: order(size(sizes)), i
    type(c_ptr) :: made
    integer(c_int32_t) :: status
    do i = 1, size(sizes)
      bytes = transfer(next(i), 0_c_intptr_t) - transfer(first, 0_c_intptr_t)
      if (mod(bytes, int(element_bytes, c_int64_t)) /= 0) &
        error stop "torchrig_tensor_from_array: The elements are not a whole number of elements apart. Copy it first."
      strides(i) = merge(1_c_int64_t, bytes / element_bytes, bytes == 0)
      order(i) = i
    end do
    if (present(axes)) then
      if (axes == TORCHRIG_REVERSED) order = order(size(order):1:-1)
    end if
    status = c_tensor_from_memory(first, dtype, size(sizes, kind=c_int32_t), sizes(order), strides(order), made)
    call take(status, made, tensor, stat)
  end subroutine

  subroutine torchrig_tensor_sizes(tensor, sizes, stat)
    type(torchrig_tensor), intent(in) :: tensor
    integer(c_int64_t), allocatable, intent(out) :: sizes(:)
    integer, intent(out), optional :: stat
    type(c_ptr) :: found
    type(c_tensor_info), pointer :: info
    integer(c_int64_t), pointer :: own(:)
    call check(c_tensor_describe(tensor%handle, found), stat)
    if (.not. c_associated(found)) return
    call c_f_pointer(found, info)
    call c_f_pointer(info%sizes, own, [info%ndim])
    sizes = own
  end subroutine

  subroutine torchrig_tensor_item(tensor, value, stat)
    type(torchrig_tensor), intent(in) :: tensor
    real(c_double), intent(out) :: value
    integer, intent(out), optional :: stat
    call check(c_tensor_item(tensor%handle, value), stat)
  end subroutine

  subroutine torchrig_tensor_copy(to, from, stat)
    type(torchrig_tensor), intent(in) :: to, from
    integer, intent(out), optional :: stat
    call check(c_tensor_copy(to%handle, from%handle), stat)
  end subroutine

  subroutine torchrig_model_load(path, model, options, stat)
    character(*), intent(in) :: path
    type(torchrig_model), intent(inout) :: model
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    call free_model(model)
    call check(c_model_load(text(path), text(options), model%handle), stat)
  end subroutine

  ! The inputs and the outputs, a line each.
  subroutine torchrig_model_signature(model, signature, method, stat)
    type(torchrig_model), intent(in) :: model
    character(:), allocatable, intent(out) :: signature
    character(*), intent(in), optional :: method
    integer, intent(out), optional :: stat
    type(c_ptr) :: found
    type(c_signature), pointer :: info
    call check(c_model_signature(model%handle, method_name(method), found), stat)
    if (.not. c_associated(found)) return
    call c_f_pointer(found, info)
    call from_c(info%text, signature)
  end subroutine

  subroutine torchrig_model_set_training(model, is_training, stat)
    type(torchrig_model), intent(in) :: model
    logical, intent(in) :: is_training
    integer, intent(out), optional :: stat
    call check(c_model_set_training(model%handle, merge(1_c_int32_t, 0_c_int32_t, is_training)), stat)
  end subroutine

  subroutine torchrig_model_freeze(model, stat)
    type(torchrig_model), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_model_freeze(model%handle), stat)
  end subroutine

  subroutine torchrig_model_call(model, inputs, outputs, method, record, stat)
    type(torchrig_model), intent(in) :: model
    type(torchrig_tensor), intent(in) :: inputs(:)
    type(torchrig_tensor), intent(inout) :: outputs(:)
    character(*), intent(in), optional :: method
    logical, intent(in), optional :: record
    integer, intent(out), optional :: stat
    type(c_ptr) :: made(size(outputs))
    integer(c_int32_t) :: status
    status = c_model_call(model%handle, method_name(method), handles(inputs), size(inputs, kind=c_size_t), &
                          made, size(outputs, kind=c_size_t), flags(record))
    call take_all(status, made, outputs, stat)
  end subroutine

  subroutine torchrig_model_weight(model, name, weight, stat)
    type(torchrig_model), intent(in) :: model
    character(*), intent(in) :: name
    type(torchrig_tensor), intent(inout) :: weight
    integer, intent(out), optional :: stat
    type(c_ptr) :: made
    integer(c_int32_t) :: status
    status = c_model_weight(model%handle, text(name), made)
    call take(status, made, weight, stat)
  end subroutine

  subroutine torchrig_model_save(model, path, stat)
    type(torchrig_model), intent(in) :: model
    character(*), intent(in) :: path
    integer, intent(out), optional :: stat
    call check(c_model_save(model%handle, text(path)), stat)
  end subroutine

  subroutine torchrig_model_load_weights(model, path, stat)
    type(torchrig_model), intent(in) :: model
    character(*), intent(in) :: path
    integer, intent(out), optional :: stat
    call check(c_model_load_weights(model%handle, text(path)), stat)
  end subroutine

  subroutine torchrig_tensor_set_requires_grad(tensor, is_required, stat)
    type(torchrig_tensor), intent(in) :: tensor
    logical, intent(in) :: is_required
    integer, intent(out), optional :: stat
    call check(c_tensor_set_requires_grad(tensor%handle, merge(1_c_int32_t, 0_c_int32_t, is_required)), stat)
  end subroutine

  subroutine torchrig_tensor_grad(tensor, gradient, stat)
    type(torchrig_tensor), intent(in) :: tensor
    type(torchrig_tensor), intent(inout) :: gradient
    integer, intent(out), optional :: stat
    type(c_ptr) :: made
    integer(c_int32_t) :: status
    status = c_tensor_grad(tensor%handle, made)
    call take(status, made, gradient, stat)
  end subroutine

  subroutine torchrig_loss(name, output, target, loss, stat)
    character(*), intent(in) :: name
    type(torchrig_tensor), intent(in) :: output, target
    type(torchrig_tensor), intent(inout) :: loss
    integer, intent(out), optional :: stat
    type(c_ptr) :: made
    integer(c_int32_t) :: status
    status = c_loss(text(name), output%handle, target%handle, made)
    call take(status, made, loss, stat)
  end subroutine

  subroutine torchrig_backward(outputs, output_gradients, stat)
    type(torchrig_tensor), intent(in) :: outputs(:)
    type(torchrig_tensor), intent(in), optional :: output_gradients(:)
    integer, intent(out), optional :: stat
    type(c_ptr) :: given(size(outputs))
    given = c_null_ptr
    if (present(output_gradients)) then
      if (size(output_gradients) /= size(outputs)) &
        error stop "torchrig_backward: Give as many output gradients as outputs."
      given = handles(output_gradients)
    end if
    call check(c_backward(handles(outputs), given, size(outputs, kind=c_size_t)), stat)
  end subroutine

  subroutine torchrig_gradients(output, inputs, gradients, output_gradient, record, stat)
    type(torchrig_tensor), intent(in) :: output, inputs(:)
    type(torchrig_tensor), intent(inout) :: gradients(:)
    type(torchrig_tensor), intent(in), optional :: output_gradient
    logical, intent(in), optional :: record
    integer, intent(out), optional :: stat
    type(c_ptr) :: given, made(size(inputs))
    integer(c_int32_t) :: status
    if (size(gradients) /= size(inputs)) &
      error stop "torchrig_gradients: Give as many gradients as inputs."
    given = c_null_ptr
    if (present(output_gradient)) given = output_gradient%handle
    status = c_gradients(output%handle, given, handles(inputs), made, size(inputs, kind=c_size_t), flags(record))
    call take_all(status, made, gradients, stat)
  end subroutine

  subroutine torchrig_optimizer_create(model, name, optimizer, options, stat)
    type(torchrig_model), intent(in) :: model
    character(*), intent(in) :: name
    type(torchrig_optimizer), intent(inout) :: optimizer
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    call free_optimizer(optimizer)
    call check(c_optimizer_create(model%handle, text(name), text(options), optimizer%handle), stat)
  end subroutine

  subroutine torchrig_optimizer_zero_grad(optimizer, stat)
    type(torchrig_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_zero_grad(optimizer%handle), stat)
  end subroutine

  subroutine torchrig_optimizer_step(optimizer, stat)
    type(torchrig_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_step(optimizer%handle), stat)
  end subroutine

  subroutine torchrig_optimizer_set_lr(optimizer, lr, stat)
    type(torchrig_optimizer), intent(in) :: optimizer
    real(c_double), intent(in) :: lr
    integer, intent(out), optional :: stat
    call check(c_optimizer_set_lr(optimizer%handle, lr), stat)
  end subroutine

  subroutine torchrig_checkpoints_open(folder, model, checkpoints, optimizer, options, stat)
    character(*), intent(in) :: folder
    type(torchrig_model), intent(in) :: model
    type(torchrig_checkpoints), intent(inout) :: checkpoints
    type(torchrig_optimizer), intent(in), optional :: optimizer
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(c_ptr) :: given
    call free_checkpoints(checkpoints)
    given = c_null_ptr
    if (present(optimizer)) given = optimizer%handle
    call check(c_checkpoints_open(text(folder), model%handle, given, text(options), checkpoints%handle), stat)
  end subroutine

  subroutine torchrig_checkpoints_track(checkpoints, name, tensor, stat)
    type(torchrig_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    type(torchrig_tensor), intent(in) :: tensor
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track(checkpoints%handle, text(name), tensor%handle), stat)
  end subroutine

  subroutine torchrig_checkpoints_save(checkpoints, step, stat)
    type(torchrig_checkpoints), intent(in) :: checkpoints
    integer(c_int64_t), intent(in) :: step
    integer, intent(out), optional :: stat
    call check(c_checkpoints_save(checkpoints%handle, step), stat)
  end subroutine

  subroutine torchrig_checkpoints_resume(checkpoints, step, stat)
    type(torchrig_checkpoints), intent(in) :: checkpoints
    integer(c_int64_t), intent(out) :: step
    integer, intent(out), optional :: stat
    call check(c_checkpoints_resume(checkpoints%handle, step), stat)
  end subroutine

  subroutine torchrig_world_create(world, options, stat)
    type(torchrig_world), intent(inout) :: world
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    call free_world(world)
    call check(c_world_create(text(options), world%handle), stat)
  end subroutine

  subroutine torchrig_world_listen(address, host, stat)
    character(TORCHRIG_ADDRESS_SIZE), intent(out) :: address
    character(*), intent(in), optional :: host
    integer, intent(out), optional :: stat
    call check(c_world_listen(text(host), address, len(address, kind=c_size_t)), stat)
    address(index(address, c_null_char):) = ""
  end subroutine

  subroutine torchrig_world_join(address, rank, size, world, options, stat)
    character(*), intent(in) :: address
    integer, intent(in) :: rank, size
    type(torchrig_world), intent(inout) :: world
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    call free_world(world)
    call check(c_world_join(text(address), int(rank, c_int32_t), int(size, c_int32_t), text(options), &
                            world%handle), stat)
  end subroutine

  subroutine torchrig_world_rank(world, rank, size, stat)
    type(torchrig_world), intent(in) :: world
    integer(c_int32_t), intent(out) :: rank, size
    integer, intent(out), optional :: stat
    call check(c_world_rank(world%handle, rank, size), stat)
  end subroutine

  subroutine torchrig_model_distribute(model, world, options, stat)
    type(torchrig_model), intent(in) :: model
    type(torchrig_world), intent(in) :: world
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: stat
    call check(c_model_distribute(model%handle, world%handle, text(options)), stat)
  end subroutine

  impure elemental subroutine free_tensor(tensor, stat)
    type(torchrig_tensor), intent(inout) :: tensor
    integer, intent(out), optional :: stat
    call check(c_tensor_free(tensor%handle), stat)
    tensor%handle = c_null_ptr
  end subroutine

  subroutine free_model(model, stat)
    type(torchrig_model), intent(inout) :: model
    integer, intent(out), optional :: stat
    call check(c_model_free(model%handle), stat)
    model%handle = c_null_ptr
  end subroutine

  subroutine free_optimizer(optimizer, stat)
    type(torchrig_optimizer), intent(inout) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_free(optimizer%handle), stat)
    optimizer%handle = c_null_ptr
  end subroutine

  subroutine free_checkpoints(checkpoints, stat)
    type(torchrig_checkpoints), intent(inout) :: checkpoints
    integer, intent(out), optional :: stat
    call check(c_checkpoints_free(checkpoints%handle), stat)
    checkpoints%handle = c_null_ptr
  end subroutine

  subroutine free_world(world, stat)
    type(torchrig_world), intent(inout) :: world
    integer, intent(out), optional :: stat
    call check(c_world_free(world%handle), stat)
    world%handle = c_null_ptr
  end subroutine

  subroutine check(status, stat)
    integer(c_int32_t), intent(in) :: status
    integer, intent(out), optional :: stat
    character(:), allocatable :: message
    if (present(stat)) then
      stat = status
    else if (status /= TORCHRIG_OK) then
      call torchrig_last_error(message)
      error stop message
    end if
  end subroutine

  ! The old tensor goes only now, since it may have been an input of the call.
  subroutine take(status, made, tensor, stat)
    integer(c_int32_t), intent(in) :: status
    type(c_ptr), intent(in) :: made
    type(torchrig_tensor), intent(inout) :: tensor
    integer, intent(out), optional :: stat
    call check(status, stat)
    if (status /= TORCHRIG_OK) return
    call free_tensor(tensor)
    tensor%handle = made
  end subroutine

  subroutine take_all(status, made, tensors, stat)
    integer(c_int32_t), intent(in) :: status
    type(c_ptr), intent(in) :: made(:)
    type(torchrig_tensor), intent(inout) :: tensors(:)
    integer, intent(out), optional :: stat
    integer :: i
    call check(status, stat)
    do i = 1, size(tensors)
      call take(status, made(i), tensors(i), stat)
    end do
  end subroutine

  function handles(tensors)
    type(torchrig_tensor), intent(in) :: tensors(:)
    type(c_ptr) :: handles(size(tensors))
    handles = tensors%handle
  end function

  integer(c_int32_t) function flags(record)
    logical, intent(in), optional :: record
    flags = 0
    if (present(record)) flags = merge(TORCHRIG_RECORD, flags, record)
  end function

  ! An array, since gfortran keeps the length of a string result in a variable that threads share.
  function text(string)
    character(*), intent(in), optional :: string
    character(kind=c_char), allocatable :: text(:)
    integer :: i
    if (present(string)) then
      text = [(string(i:i), i=1, len_trim(string)), c_null_char]
    else
      text = [c_null_char]
    end if
  end function

  function method_name(method)
    character(*), intent(in), optional :: method
    character(kind=c_char), allocatable :: method_name(:)
    if (present(method)) then
      method_name = text(method)
    else
      method_name = text("forward")
    end if
  end function

  subroutine from_c(pointer, string)
    type(c_ptr), intent(in) :: pointer
    character(:), allocatable, intent(out) :: string
    character(kind=c_char), pointer :: characters(:)
    call c_f_pointer(pointer, characters, [c_strlen(pointer)])
    allocate (character(size(characters)) :: string)
    string = transfer(characters, string)
  end subroutine
end module
