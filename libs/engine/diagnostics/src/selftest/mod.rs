//! A device's results against the CPU's: each operation at odd shapes, and a tiny model of each architecture.

mod check;
mod delta_net;
mod experts;
mod lora;
mod models;
mod operations;
mod runner;
mod sampler;
mod steady_routing;

use std::sync::Arc;

use anyhow::bail;
use gauntlet_cpu::Cpu;
use gauntlet_cuda::{Cuda, FastPath, FastPaths, Gpu};
use gauntlet_device::{Device, DeviceArgs};

pub use self::check::Outcome;
use self::check::{Backends, Check};
pub use self::runner::{SelftestArgs, SelftestReport, selftest};

fn checks() -> Vec<Check> {
    [operations::checks(), lora::checks(), experts::checks(), delta_net::checks(), sampler::checks(), models::checks()]
        .into_iter()
        .flatten()
        .collect()
}

fn warn_if_without_cublas(cuda: &Cuda) {
    if !cuda.has(FastPath::CublasBf16) {
        tracing::warn!(
            "no cuBLASLt from 12.4 on that suits the driver is on the library path, so large batches will be slow"
        );
    }
}

/// Opens the device. A GPU first runs the quick checks, and keeps only the fast paths that pass them.
pub fn open_tested(args: &DeviceArgs, gpu: Option<Gpu>) -> anyhow::Result<Device> {
    let device = args.open_untested(gpu)?;
    if let Device::Cuda(cuda) = &device {
        keep_what_passes(cuda, args.cpu()?)?;
    }
    Ok(device)
}

/// Turns off each fast path that makes a quick check fail.
fn keep_what_passes(cuda: &Arc<Cuda>, reference: Cpu) -> anyhow::Result<()> {
    let (pair, wanted) =
        (Backends { reference: Arc::new(reference), device: Device::Cuda(cuda.clone()) }, cuda.paths());
    warn_if_without_cublas(cuda);
    let first_failure = |paths: &FastPaths| {
        cuda.use_only(paths);
        match checks().iter().filter(|check| check.is_quick).map(|check| check.run(&pair)).find(|it| !it.passed) {
            Some(outcome) if cuda.free_bytes().is_err() => {
                bail!("the self-test lost the GPU ({outcome}): run `gauntlet selftest`, and see --without")
            }
            failure => Ok(failure),
        }
    };
    if first_failure(&wanted)?.is_none() {
        return Ok(());
    }
    let mut kept = FastPaths::new();
    if let Some(outcome) = first_failure(&kept)? {
        if outcome.ran_out_of_memory {
            bail!(
                "the GPU is full: it has {} MiB free, which is too little even for the self-test",
                cuda.free_bytes()? >> 20
            );
        }
        bail!("the GPU fails its self-test even with no fast path ({outcome}): run `gauntlet selftest`");
    }
    for path in wanted {
        let with_it = &kept | &[path].into();
        match first_failure(&with_it)? {
            None => kept = with_it,
            Some(outcome) => tracing::warn!("{path} will not be used, since it fails the self-test ({outcome})"),
        }
    }
    cuda.use_only(&kept);
    Ok(())
}
