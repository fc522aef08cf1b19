    ! The body of torchrig_tensor_from_array for each type. Fortran does not tell an array's strides,
    ! so this takes the addresses of its first element and of that element's neighbours.
    type(torchrig_tensor), intent(inout) :: tensor
    integer(c_int), intent(in), optional :: axes
    integer(c_int), intent(out), optional :: stat
    type(c_ptr) :: first, next(rank(array))
    integer :: second(rank(array))

    first = c_null_ptr
    next = c_null_ptr
    second = min(2, shape(array))
    if (size(array, kind=c_int64_t) > 0) then
      associate (l => lbound(array), s => lbound(array) + second - 1)
        select rank (array)
        rank (0)
          first = c_loc(array)
        rank (1)
          first = c_loc(array(l(1)))
          next = [c_loc(array(s(1)))]
        rank (2)
          first = c_loc(array(l(1), l(2)))
          next = [c_loc(array(s(1), l(2))), c_loc(array(l(1), s(2)))]
        rank (3)
          first = c_loc(array(l(1), l(2), l(3)))
          next = [c_loc(array(s(1), l(2), l(3))), c_loc(array(l(1), s(2), l(3))), &
                  c_loc(array(l(1), l(2), s(3)))]
        rank (4)
          first = c_loc(array(l(1), l(2), l(3), l(4)))
          next = [c_loc(array(s(1), l(2), l(3), l(4))), c_loc(array(l(1), s(2), l(3), l(4))), &
                  c_loc(array(l(1), l(2), s(3), l(4))), c_loc(array(l(1), l(2), l(3), s(4)))]
        rank (5)
          first = c_loc(array(l(1), l(2), l(3), l(4), l(5)))
          next = [c_loc(array(s(1), l(2), l(3), l(4), l(5))), c_loc(array(l(1), s(2), l(3), l(4), l(5))), &
                  c_loc(array(l(1), l(2), s(3), l(4), l(5))), c_loc(array(l(1), l(2), l(3), s(4), l(5))), &
                  c_loc(array(l(1), l(2), l(3), l(4), s(5)))]
        rank default
          error stop "torchrig_tensor_from_array: The array has more than 5 dimensions. Point a smaller rank at it."
        end select
      end associate
    end if
    call make_view(first, next, shape(array, kind=c_int64_t), storage_size(array) / 8, dtype, tensor, axes, stat)
