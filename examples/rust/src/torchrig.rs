//! A safe wrapper of the part of torchrig/c_api.h that forces need, for tensors of f64.

use std::ffi::{c_void, CStr, CString};
use std::marker::PhantomData;
use std::os::raw::c_char;
use std::ptr::{null, null_mut};

type Handle = *mut c_void;
const FLOAT64: i32 = 2;
const RECORD: u32 = 1;

#[repr(C)]
struct TensorInfo {
    data: *const c_void,
    dtype: i32,
    ndim: i32,
    sizes: *const i64,
}

extern "C" {
    fn torchrig_last_error() -> *const c_char;
    fn torchrig_tensor_from_memory(
        data: *mut c_void,
        dtype: i32,
        ndim: i32,
        sizes: *const i64,
        strides: *const i64,
        tensor: *mut Handle,
    ) -> i32;
    fn torchrig_tensor_describe(tensor: Handle, info: *mut *const TensorInfo) -> i32;
    fn torchrig_tensor_copy(to: Handle, from: Handle) -> i32;
    fn torchrig_tensor_set_requires_grad(tensor: Handle, is_required: i32) -> i32;
    fn torchrig_tensor_free(tensor: Handle) -> i32;
    fn torchrig_model_load(path: *const c_char, options: *const c_char, model: *mut Handle) -> i32;
    fn torchrig_model_set_training(model: Handle, is_training: i32) -> i32;
    fn torchrig_model_call(
        model: Handle,
        method: *const c_char,
        inputs: *const Handle,
        input_count: usize,
        outputs: *mut Handle,
        output_count: usize,
        flags: u32,
    ) -> i32;
    fn torchrig_model_free(model: Handle) -> i32;
    fn torchrig_gradients(
        output: Handle,
        output_gradient: Handle,
        inputs: *const Handle,
        gradients: *mut Handle,
        count: usize,
        flags: u32,
    ) -> i32;
}

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn check(status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: The message is never null, and lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr(torchrig_last_error()) };
    Err(message.to_string_lossy().into())
}

/// It borrows a slice for `'a`. The library's results own their memory, and so are `'static`.
pub struct Tensor<'a> {
    handle: Handle,
    memory: PhantomData<&'a mut [f64]>,
}

impl<'a> Tensor<'a> {
    fn empty() -> Self {
        Tensor { handle: null_mut(), memory: PhantomData }
    }

    /// The slice is mutable, since a model may write to its input.
    pub fn view(values: &'a mut [f64], sizes: &[i64]) -> Result<Self> {
        let count =
            sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size.try_into().ok()?));
        if count != Some(values.len()) {
            return Err(format!("{} values do not have the sizes {sizes:?}", values.len()).into());
        }
        let (data, ndim) = (values.as_mut_ptr().cast(), sizes.len().try_into()?);
        let mut tensor = Self::empty();
        // SAFETY: The sizes cover the slice exactly, and the tensor borrows it.
        check(unsafe {
            torchrig_tensor_from_memory(
                data,
                FLOAT64,
                ndim,
                sizes.as_ptr(),
                null(),
                &mut tensor.handle,
            )
        })?;
        Ok(tensor)
    }

    pub fn requires_grad(self) -> Result<Self> {
        // SAFETY: Here and below, a handle is live or null, and the library checks for null.
        check(unsafe { torchrig_tensor_set_requires_grad(self.handle, 1) })?;
        Ok(self)
    }

    pub fn sizes(&self) -> Result<Vec<i64>> {
        let mut info = null();
        // SAFETY: On success the description has `ndim` sizes, and lasts as long as the handle.
        unsafe {
            check(torchrig_tensor_describe(self.handle, &mut info))?;
            Ok((0..(*info).ndim as usize).map(|i| *(*info).sizes.add(i)).collect())
        }
    }

    /// The values in C's order, from any dtype and device.
    pub fn to_vec(&self) -> Result<Vec<f64>> {
        let sizes = self.sizes()?;
        let mut values = vec![0.0; sizes.iter().product::<i64>() as usize];
        check(unsafe {
            torchrig_tensor_copy(Tensor::view(&mut values, &sizes)?.handle, self.handle)
        })?;
        Ok(values)
    }

    /// Of a result that is one number, by an input of the call that gave it.
    pub fn gradient(&self, input: &Tensor) -> Result<Tensor<'static>> {
        let mut gradient = Tensor::empty();
        check(unsafe {
            torchrig_gradients(self.handle, null_mut(), &input.handle, &mut gradient.handle, 1, 0)
        })?;
        Ok(gradient)
    }
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        unsafe { torchrig_tensor_free(self.handle) };
    }
}

/// A model in eval mode. Like a tensor, it stays on its thread.
pub struct Model(Handle);

impl Model {
    pub fn load(path: &str) -> Result<Self> {
        let path = CString::new(path)?;
        let mut model = Model(null_mut());
        check(unsafe { torchrig_model_load(path.as_ptr(), null(), &mut model.0) })?;
        check(unsafe { torchrig_model_set_training(model.0, 0) })?;
        Ok(model)
    }

    /// Calls a forward() with one output, and records the call, so that the output has gradients.
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Tensor<'static>> {
        let handles: Vec<Handle> = inputs.iter().map(|input| input.handle).collect();
        let mut output = Tensor::empty();
        // SAFETY: The counts are those of the arrays, and the record keeps copies of the inputs.
        check(unsafe {
            torchrig_model_call(
                self.0,
                null(),
                handles.as_ptr(),
                handles.len(),
                &mut output.handle,
                1,
                RECORD,
            )
        })?;
        Ok(output)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        unsafe { torchrig_model_free(self.0) };
    }
}
