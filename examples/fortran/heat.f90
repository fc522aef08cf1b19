! mpirun -n RANKS heat IN.pt2 OUT.pt2
!
! Solves the heat equation on a plate, of which each rank has a strip. Meanwhile all ranks train one
! network, each on its own strip, to tell the change of the next ten steps in one call.
program heat
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use torchrig
  implicit none

  integer, parameter :: nx = 24, ny = 16, rounds = 200
  ! A strip, with a border that is the plate's cold edge or a row of the neighbouring rank.
  real(real64), target :: u(0:nx + 1, 0:ny + 1), change(nx, ny), guess(0:nx + 1, 0:ny + 1)
  real(real64) :: own_loss, loss_sum
  type(torchrig_world) :: world
  type(torchrig_model) :: model
  type(torchrig_optimizer) :: optimizer
  type(torchrig_tensor) :: field, wanted, interior, forecast(1), loss
  character(4096) :: path
  integer :: rank, ranks, round, step, i, j

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call join_world()

  call get_command_argument(1, path)
  call torchrig_model_load(path, model)
  call torchrig_model_distribute(model, world)
  call torchrig_optimizer_create(model, "adam", optimizer, '{"lr": 0.01}')
  ! These tensors are the solver's own arrays, so they always have its latest values.
  call torchrig_tensor_from_array(u, field)
  call torchrig_tensor_from_array(change, wanted)

  u = 0
  do concurrent(i=1:nx, j=1:ny)
    u(i, j) = sin(0.3_real64 * i) * cos(0.2_real64 * (rank * ny + j))
  end do
  call exchange_borders()

  do round = 1, rounds
    call torchrig_model_call(model, [field], forecast, record=.true.)
    change = -u(1:nx, 1:ny)
    do step = 1, 10
      call advance()
    end do
    change = change + u(1:nx, 1:ny)

    call torchrig_loss("mse", forecast(1), wanted, loss)
    call torchrig_optimizer_zero_grad(optimizer)
    call torchrig_backward([loss])
    call torchrig_optimizer_step(optimizer)

    call torchrig_tensor_item(loss, own_loss)
    call MPI_Reduce(own_loss, loss_sum, 1, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD)
    if (rank == 0 .and. (round == 1 .or. mod(round, 50) == 0)) &
      print "(a, i0, a, es16.9)", "round ", round, ": loss", loss_sum / ranks
  end do

  ! A result can go into a section of an array too.
  guess = 0
  call torchrig_tensor_from_array(guess(1:nx, 1:ny), interior)
  call torchrig_model_call(model, [field], forecast)
  call torchrig_tensor_copy(interior, forecast(1))
  if (rank == 0) print "(a, es17.9)", "forecast at (3, 5):", u(3, 5) + guess(3, 5)

  call get_command_argument(2, path)
  if (rank == 0) call torchrig_model_save(model, path)
  call torchrig_free(forecast)
  call torchrig_free(loss)
  call torchrig_free(interior)
  call torchrig_free(wanted)
  call torchrig_free(field)
  call torchrig_free(optimizer)
  call torchrig_free(model)
  call torchrig_free(world)
  call MPI_Finalize()

contains

  ! MPI carries only the address. A job on one host listens only on loopback.
  subroutine join_world()
    character(TORCHRIG_ADDRESS_SIZE) :: address
    character(MPI_MAX_PROCESSOR_NAME) :: host
    type(MPI_Comm) :: on_host
    integer :: neighbours, length
    call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, on_host)
    call MPI_Comm_size(on_host, neighbours)
    call MPI_Comm_free(on_host)
    host = ""
    if (neighbours < ranks) call MPI_Get_processor_name(host, length)
    if (rank == 0) call torchrig_world_listen(address, host)
    call MPI_Bcast(address, len(address), MPI_CHARACTER, 0, MPI_COMM_WORLD)
    call torchrig_world_join(address, rank, ranks, world)
    ! The ranks have the cores already.
    call torchrig_set_num_threads(1)
  end subroutine

  subroutine advance()
    u(1:nx, 1:ny) = u(1:nx, 1:ny) + 0.02_real64 * (u(0:nx - 1, 1:ny) + u(2:nx + 1, 1:ny) &
                    + u(1:nx, 0:ny - 1) + u(1:nx, 2:ny + 1) - 4 * u(1:nx, 1:ny))
    call exchange_borders()
  end subroutine

  subroutine exchange_borders()
    integer :: below, above
    below = merge(rank - 1, MPI_PROC_NULL, rank > 0)
    above = merge(rank + 1, MPI_PROC_NULL, rank < ranks - 1)
    call MPI_Sendrecv(u(:, ny), nx + 2, MPI_DOUBLE_PRECISION, above, 0, &
                      u(:, 0), nx + 2, MPI_DOUBLE_PRECISION, below, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(u(:, 1), nx + 2, MPI_DOUBLE_PRECISION, below, 1, &
                      u(:, ny + 1), nx + 2, MPI_DOUBLE_PRECISION, above, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
  end subroutine
end program
