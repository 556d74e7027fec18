//! The compiled kernels, loaded and launched.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::{result, sys};
use gauntlet_engine::Fault;

use super::compiler::Compiled;
use super::{Context, checked};

pub struct Module {
    handle: sys::CUmodule,
    /// Each kernel, with the size of its parameter struct.
    functions: HashMap<&'static str, (sys::CUfunction, usize)>,
    context: Arc<Context>,
}

// SAFETY: the driver takes its handles from any thread.
unsafe impl Send for Module {}

impl Module {
    pub fn load(context: &Arc<Context>, compiled: &Compiled) -> Result<Self, Fault> {
        // SAFETY: the image is whole, as NVRTC made it.
        let handle = checked(unsafe { result::module::load_data(compiled.image.as_ptr().cast()) })?;
        Ok(Self { handle, functions: HashMap::new(), context: context.clone() })
    }

    pub fn launch(
        &mut self,
        name: &'static str,
        blocks: [usize; 3],
        [threads, shared_bytes]: [usize; 2],
        params: &[u8],
    ) -> Result<(), Fault> {
        let (function, bytes) = self.function(name, shared_bytes)?;
        assert_eq!(params.len(), bytes, "{name} takes other parameters");
        let (grid, block) = (blocks.map(|count| count as u32).into(), (threads as u32, 1, 1));
        let mut params = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the driver reads that many bytes, before it returns.
        checked(unsafe {
            result::launch_kernel(function, grid, block, shared_bytes as u32, self.context.stream, &mut params)
        })
    }

    /// A kernel has the same dynamic shared memory at every launch, and more than 48 KiB must be asked for.
    fn function(&mut self, name: &'static str, shared_bytes: usize) -> Result<(sys::CUfunction, usize), Fault> {
        if !self.functions.contains_key(name) {
            let (symbol, mut offset, mut bytes) = (CString::new(name).expect("a name is text"), 0, 0);
            // SAFETY: the module lives as long as `self`, and the last call writes two integers.
            let function = checked(unsafe {
                result::module::get_function(self.handle, symbol).and_then(|function| {
                    let shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    result::function::set_function_attribute(function, shared, shared_bytes as i32)?;
                    sys::cuFuncGetParamInfo(function, 0, &mut offset, &mut bytes).result().map(|()| function)
                })
            })?;
            self.functions.insert(name, (function, bytes));
        }
        Ok(self.functions[name])
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.context.enter().and_then(|()| self.context.wait()).is_ok() {
            // SAFETY: none of its kernels is running.
            let _ = unsafe { result::module::unload(self.handle) };
        }
    }
}
