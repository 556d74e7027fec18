//! The engine's operations on an NVIDIA GPU. The driver and the libraries are loaded at run time, and the kernels are
//! compiled then, so building needs nothing of CUDA.
//!
//! An operation only records its launches in a [`step`], where adjacent row operations are fused ([`fusion`]). When a
//! result is asked for, the launches start together, as a CUDA graph if they have been seen before ([`launcher`]).

mod attention;
mod backend;
mod cache;
mod choice;
mod delta_net;
mod driver;
mod encoding;
mod experts;
mod footprint;
mod fusion;
mod launcher;
mod layout;
mod linear;
mod lora;
mod matrix;
mod params;
mod paths;
mod peaks;
mod rows;
mod sampler;
mod source;
mod step;
mod tiling;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

use gauntlet_engine::Fault;

pub use cache::Cache;
pub use choice::DeviceChoice;
pub use delta_net::States;
pub use driver::Gpu;
use driver::{Blas, Compiler, Context, Module, spelled};
pub use experts::Experts;
pub use footprint::{Footprint, STEP_TOKENS};
use launcher::Launcher;
pub use lora::Adapter;
pub use matrix::Matrix;
pub use paths::{FastPath, FastPaths};
pub use peaks::GpuPeaks;
pub use rows::Rows;
use step::Step;

const FP8_CAPABILITY: u32 = 89;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no NVIDIA driver (libcuda.so.1)")]
    NoDriver,
    #[error("the NVIDIA driver's library (libcuda.so.1) is not on the library path")]
    NoDriverLibrary,
    #[error("the NVIDIA driver does not start: {0}")]
    BrokenDriver(String),
    #[error("the NVIDIA driver is for CUDA {}, and 12.4 is needed (driver 550)", spelled(*.0))]
    OldDriver(i32),
    #[error("there is no GPU: {0}")]
    NoGpu(String),
    #[error("there is no GPU {index}: this machine has {count}, counted from 0")]
    NoSuchGpu { index: usize, count: usize },
    #[error("the {} is sm_{}, and sm_80 or later is needed", .0.name, .0.capability)]
    OldGpu(Gpu),
    #[error(
        "no NVRTC for a driver of CUDA {} is on the library path: libnvrtc.so.12 comes with CUDA 12, or PyPI's \
         nvidia-cuda-nvrtc-cu12",
        spelled(*.driver)
    )]
    NoCompiler { driver: i32 },
    #[error("NVRTC on the library path is {}, and 12.4 is needed", spelled(*.0))]
    OldCompiler(i32),
    #[error("there is a GPU, but it cannot be used, since {0}. To run on the CPU instead, give --device cpu")]
    Unusable(Box<Error>),
    #[error("the kernels do not compile: {0}")]
    Compile(String),
    #[error(transparent)]
    Device(#[from] Fault),
}

/// The CUDA back end. It runs one model at a time.
pub struct Cuda {
    gpu: Gpu,
    available: FastPaths,
    random_weights: bool,
    state: Mutex<DeviceState>,
}

struct DeviceState {
    products: linear::Products,
    low_rank: lora::LowRankProducts,
    attention: attention::PagedAttention,
    mixtures: experts::Mixtures,
    delta_nets: delta_net::DeltaNets,
    sampler: sampler::GpuSampler,
    step: Step,
    /// The first fault that occurred while this step was being recorded.
    fault: Option<Fault>,
}

impl Cuda {
    /// Every fast path that the GPU and the libraries support starts out enabled.
    pub fn new(gpu: Gpu) -> Result<Self, Error> {
        let context = Context::new(&gpu)?;
        let compiled = Compiler::for_driver(gpu.driver)?.compile(&source::source(), gpu.capability)?;
        let (module, blas) = (Module::load(&context, &compiled)?, Blas::new(&context, gpu.driver)?);
        let has = |path: &FastPath| match path {
            FastPath::CublasBf16 => blas.is_some(),
            FastPath::CublasFp8 => blas.is_some() && gpu.capability >= FP8_CAPABILITY,
            _ => true,
        };
        let available: FastPaths = FastPath::ALL.into_iter().filter(has).collect();
        let step = Step::new(&gpu, context.clone(), Launcher::new(&context, module, blas), available.clone())?;
        let (products, low_rank, attention, mixtures, delta_nets, sampler) = Default::default();
        let state =
            Mutex::new(DeviceState { products, low_rank, attention, mixtures, delta_nets, sampler, step, fault: None });
        Ok(Self { gpu, available, random_weights: false, state })
    }

    /// For benchmarks: matrices loaded after this are filled with random weights on the device, instead of being read.
    pub fn use_random_weights(&mut self) {
        self.random_weights = true;
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Whether the GPU and the libraries support `path`, even if it is turned off.
    pub fn has(&self, path: FastPath) -> bool {
        self.available.contains(&path)
    }

    /// The fast paths that are turned on.
    pub fn paths(&self) -> FastPaths {
        self.state().step.paths.clone()
    }

    pub fn use_only(&self, paths: &FastPaths) {
        self.state().step.paths = paths & &self.available;
    }

    pub fn free_bytes(&self) -> Result<usize, Fault> {
        self.now(|DeviceState { step, .. }| step.start().and_then(|()| step.context.free_bytes()))
    }

    fn state(&self) -> MutexGuard<'_, DeviceState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records deferred work. After a fault, further work is skipped until [`Self::now`] has reported it.
    fn record(&self, work: impl FnOnce(&mut DeviceState) -> Result<(), Fault>) {
        let mut state = self.state();
        if state.fault.is_none() {
            state.fault = state.step.context.enter().and_then(|()| work(&mut state)).err();
        }
    }

    /// Runs `work` immediately. A fault in it, or in the work recorded earlier, discards the step.
    fn now<T>(&self, work: impl FnOnce(&mut DeviceState) -> Result<T, Fault>) -> Result<T, Fault> {
        let mut state = self.state();
        state.step.context.enter()?;
        let outcome = state.fault.take().map_or_else(|| work(&mut state), Err);
        outcome.or_else(|fault| state.step.discard().and(Err(fault)))
    }
}
