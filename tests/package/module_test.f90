! What heat.f90 leaves out of the module. test_languages.py checks the printed gradients.
program module_test
  use, intrinsic :: iso_fortran_env
  use torchrig
  implicit none

  call sections_keep_their_indices()
  call components_are_shared()
  call errors_are_reported()
  call models_have_gradients_and_checkpoints()

contains

  subroutine expect(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (.not. holds) error stop what
  end subroutine

  subroutine sections_keep_their_indices()
    integer(int32), target :: whole(-1:4, 5, 4, 3, 2), number
    integer(int64), target :: part(3, 2, 2, 3, 2), row(2)
    real(real32), target :: matrix(6, 2), turned(2, 6), empty(0, 3)
    type(torchrig_tensor) :: from, to
    integer(int64), allocatable :: sizes(:)
    real(real64) :: value
    integer :: i
    whole = reshape([(i, i=1, size(whole))], shape(whole))
    call torchrig_tensor_from_array(whole(0:4:2, 2:3, ::3, :, :), from)
    call torchrig_tensor_from_array(part, to)
    call torchrig_tensor_copy(to, from)
    call expect(all(part == whole(0:4:2, 2:3, ::3, :, :)), "five dimensions")

    call torchrig_tensor_from_array(whole(1, 1, 1, 1, :), from)
    call torchrig_tensor_from_array(row, to)
    call torchrig_tensor_copy(to, from)
    call expect(all(row == whole(1, 1, 1, 1, :)), "a row")

    matrix = real(whole(:, 1:2, 1, 1, 1))
    call torchrig_tensor_from_array(matrix, from, axes=TORCHRIG_REVERSED)
    call torchrig_tensor_from_array(turned, to)
    call torchrig_tensor_copy(to, from)
    call expect(all(turned == transpose(matrix)), "reversed")

    number = 7
    call torchrig_tensor_from_array(number, from)
    call torchrig_tensor_item(from, value)
    call expect(value == 7, "a scalar")
    call torchrig_tensor_from_array(empty, from)
    call torchrig_tensor_sizes(from, sizes)
    call expect(all(sizes == [0, 3]), "no elements")
    call torchrig_free(from)
    call torchrig_free(to)
  end subroutine

  subroutine components_are_shared()
    type atom
      real(real64) :: x, y
      integer :: kind
    end type
    type(atom), target :: atoms(3)
    real(real64), target :: plain(3)
    real(real64), pointer :: xs(:)
    type(torchrig_tensor) :: from, to
    atoms = atom(1, 2, 3)
    atoms%y = [10, 20, 30]
    call torchrig_tensor_from_array(atoms%y, from)
    call torchrig_tensor_from_array(plain, to)
    call torchrig_tensor_copy(to, from)
    call expect(all(plain == [10, 20, 30]), "a component")
    xs => atoms%x
    plain = -plain
    call torchrig_tensor_from_array(xs, from)
    call torchrig_tensor_copy(from, to)
    call expect(all(atoms%x == plain .and. atoms%y == -plain .and. atoms%kind == 3), "a pointer to one")
  end subroutine

  subroutine errors_are_reported()
    real(real64), target :: values(4)
    type(torchrig_tensor) :: tensor
    type(torchrig_model) :: model
    character(:), allocatable :: message
    integer :: stat
    call torchrig_model_load("missing.pt2   ", model, stat=stat)
    call torchrig_last_error(message)
    call expect(stat == TORCHRIG_ERROR_SYSTEM .and. index(message, "missing.pt2:") > 0, message)
    call torchrig_tensor_from_array(values(4:1:-1), tensor, stat=stat)
    call expect(stat == TORCHRIG_ERROR_USAGE, "a negative stride")
  end subroutine

  subroutine models_have_gradients_and_checkpoints()
    real(real32), target :: x(2, 4), ones(2, 3), by_x(2, 4), by_bias(3)
    type(torchrig_world) :: world
    type(torchrig_model) :: model
    type(torchrig_optimizer) :: optimizer
    type(torchrig_checkpoints) :: checkpoints
    type(torchrig_tensor) :: input, weights, bias, output(1), found(1), place
    character(:), allocatable :: signature
    integer(int64) :: step
    integer :: i, rank, ranks
    call torchrig_world_create(world)
    call torchrig_world_rank(world, rank, ranks)
    call expect(rank == 0 .and. ranks == 1, "a world of one")
    call torchrig_manual_seed(0)
    call torchrig_model_load("model.pt2", model)
    call torchrig_model_set_training(model, .false.)
    call torchrig_model_signature(model, signature)
    call expect(index(signature, "float32") > 0, signature)
    call torchrig_optimizer_create(model, "sgd", optimizer)
    call torchrig_optimizer_set_lr(optimizer, 0.5_real64)

    x = reshape([(i / 8.0, i=1, 8)], shape(x))
    call torchrig_tensor_from_array(x, input)
    call torchrig_checkpoints_open("run", model, checkpoints, optimizer)
    call torchrig_checkpoints_track(checkpoints, "x", input)
    call torchrig_checkpoints_save(checkpoints, 12_int64)
    x = 0
    call torchrig_checkpoints_resume(checkpoints, step)
    call expect(step == 12, "the step")
    call torchrig_free(checkpoints)

    ones = 1
    call torchrig_tensor_from_array(ones, weights)
    call torchrig_tensor_set_requires_grad(input, .true.)
    call torchrig_model_call(model, [input], output, "forward", record=.true.)
    call torchrig_gradients(output(1), [input], found, weights)
    call torchrig_tensor_from_array(by_x, place)
    call torchrig_tensor_copy(place, found(1))
    call torchrig_backward(output, [weights])
    call torchrig_model_weight(model, "3.bias", bias)
    call torchrig_tensor_grad(bias, found(1))
    call torchrig_tensor_from_array(by_bias, place)
    call torchrig_tensor_copy(place, found(1))
    print "(f12.8)", by_x, by_bias

    call torchrig_model_load_weights(model, "model.pt2")
    call torchrig_model_freeze(model)
    call torchrig_model_call(model, [input], output, "missing")
  end subroutine
end program
