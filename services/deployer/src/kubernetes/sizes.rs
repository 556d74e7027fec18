//! What a pod asks for, from its model's size.

use gauntlet_proto::v1::{QuantizeJob, SandboxJob};

use crate::gpu::EXTERNAL_WORKING_MIB;

const MIB: u64 = 1 << 20;
/// A relay holds no model.
const RELAY_MIB: u64 = 256;
/// A quantization holds one layer as floats, in several forms, and for int4 its inputs' covariance.
const JOB_BYTES_PER_WEIGHT: u64 = 24;

/// A pod's resources, in MiB.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub memory: u64,
    pub disk: u64,
    /// The least memory that the pod's GPU must have, or `None` for a pod on the CPU.
    pub gpu_memory: Option<u64>,
    /// The memory of the second container, which runs an external engine and then has the GPUs.
    pub engine_memory: Option<u64>,
}

impl Size {
    pub const RELAY: Self = Self { memory: RELAY_MIB, disk: 0, gpu_memory: None, engine_memory: None };

    /// `spare` is for the KV cache, the tokenizers and working space.
    pub fn of_replica(artifact_bytes: u64, spare: u64, on_gpu: bool) -> Self {
        let weights = artifact_bytes.div_ceil(MIB);
        // Weights are packed, or copied to the GPU, one tensor at a time. A quarter of them allows for that.
        let (in_passing, context) = (weights / 4, crate::gpu::CONTEXT_BYTES as u64 / MIB);
        Self {
            memory: in_passing + spare + if on_gpu { context } else { weights },
            disk: weights,
            gpu_memory: on_gpu.then_some(weights + context + spare),
            engine_memory: None,
        }
    }

    /// The first container holds only the reward model, on the CPU. `gpus` are the whole replica's, and each pod's.
    pub fn of_external(model_bytes: u64, other_bytes: u64, spare: u64, gpus: Option<[u32; 2]>) -> Self {
        let (weights, own) = (model_bytes.div_ceil(MIB), Self::of_replica(other_bytes, spare, false));
        let on_host = gpus.map_or(2 * weights, |[_, in_pod]| u64::from(in_pod) * EXTERNAL_WORKING_MIB);
        Self {
            disk: own.disk + weights,
            gpu_memory: gpus.map(|[all, _]| weights / u64::from(all) + EXTERNAL_WORKING_MIB + spare),
            engine_memory: Some(on_host + EXTERNAL_WORKING_MIB),
            ..own
        }
    }

    /// The sandboxes' own caps must be reached first, or an entry's excess would look like the platform's fault.
    pub fn of_sandboxes(job: SandboxJob, spare: u64, has_gpus: bool) -> Self {
        // A sandbox's two scratch folders are in memory, and each may take a quarter of its cap.
        let memory = job.memory_mib.saturating_add(job.memory_mib / 2).saturating_add(spare);
        // An engine's needs are not known, so any GPU will do.
        let gpu_memory = (job.needs_gpu && has_gpus).then_some(1);
        Self { memory, disk: job.disk_mib, gpu_memory, engine_memory: None }
    }

    pub fn of_job(job: QuantizeJob, spare: u64) -> Self {
        let memory = spare + job.largest_matrix_weights.saturating_mul(JOB_BYTES_PER_WEIGHT).div_ceil(MIB);
        // The source, and the three artifacts that `auto` may make of it.
        Self { memory, disk: job.source_bytes.div_ceil(MIB) * 5 / 2, gpu_memory: None, engine_memory: None }
    }
}
