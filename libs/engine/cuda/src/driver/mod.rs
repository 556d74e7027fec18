//! Safe wrappers that own the handles of the driver, NVRTC and cuBLASLt. All of this crate's unsafe code is here.
//!
//! A kernel can reach whatever its parameters point at. That is always device memory, so a wrong pointer can lose the
//! device but cannot corrupt this process.
#![allow(unsafe_code)]

mod blas;
mod compiler;
mod context;
mod library;
mod memory;
mod program;

use std::path::Path;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use gauntlet_engine::Fault;

pub use self::blas::{Blas, BlasCall, BlasShape};
pub use self::compiler::Compiler;
pub use self::context::{Context, Graph, StreamEvent};
pub use self::library::spelled;
pub use self::memory::{DeviceBuffer, Download, Pinned};
pub use self::program::Module;
use crate::Error;

/// The kernel's driver makes this file for the first GPU.
const DEVICE_FILE: &str = "/dev/nvidia0";
const LEAST_CAPABILITY: u32 = 80;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub memory_bytes: usize,
    /// The compute capability, such as 86 for `sm_86`.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The newest CUDA that its driver supports, such as 12040 for 12.4.
    pub driver: i32,
}

impl Gpu {
    /// Lists the driver's GPUs, and fails if there are none. It creates no context, so it takes no GPU memory.
    pub fn all() -> Result<Vec<Self>, Error> {
        // SAFETY: this loads the driver, which is made to be loaded. Without it every other call would panic.
        if !unsafe { sys::is_culib_present() } {
            return Err(if Path::new(DEVICE_FILE).exists() { Error::NoDriverLibrary } else { Error::NoDriver });
        }
        result::init().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => Error::NoGpu(describe(error)),
            _ => Error::BrokenDriver(describe(error)),
        })?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        checked(unsafe { sys::cuDriverGetVersion(&mut version) }.result())?;
        match checked(result::device::get_count())? {
            0 => Err(Error::NoGpu("the driver reports no devices".into())),
            _ if version < library::LEAST_VERSION => Err(Error::OldDriver(version)),
            count => (0..count).map(|index| Ok(checked(Self::read(index, version))?)).collect(),
        }
    }

    pub fn is_supported(&self) -> bool {
        self.capability >= LEAST_CAPABILITY
    }

    fn read(index: i32, driver: i32) -> Result<Self, DriverError> {
        use CUdevice_attribute::*;
        let device = result::device::get(index)?;
        // SAFETY: the device came from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map(|value| value as u32);
        Ok(Self {
            index: index as usize,
            driver,
            name: result::device::get_name(device)?,
            // SAFETY: as above.
            memory_bytes: unsafe { result::device::total_mem(device) }?,
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        })
    }
}

fn describe(error: DriverError) -> String {
    format!("{} ({:?})", error.error_string().unwrap_or_default().to_string_lossy(), error.0)
}

/// Any failure but running out of memory is a broken device or a bug, and after most of those the driver refuses every
/// call.
fn checked<T>(result: Result<T, DriverError>) -> Result<T, Fault> {
    result.map_err(|error| match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Fault::OutOfMemory,
        _ => Fault::Lost(describe(error)),
    })
}
