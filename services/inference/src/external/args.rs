//! The flags that choose an engine, and the hardware that an external one gets.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gauntlet_cuda::Gpu;
use gauntlet_device::Device;
use gauntlet_proto::v1::Hardware;
use gauntlet_requests::engine::{EngineKind, VllmArgs};

use super::plan::{Memory, Nodes};
use crate::args::ModelArgs;

const CACHE_MIB_ON_A_CPU: u32 = 1024;
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
/// The pod's second container writes what `nvidia-smi` says of its GPUs here, as lines of "name, MiB".
const GPUS_FILE: &str = "gpus";

#[derive(Clone, clap::Args)]
#[group(id = "engine-choice")]
pub struct EngineArgs {
    /// The engine that runs the chat model: native or vllm
    #[arg(long, default_value = "native")]
    pub engine: EngineKind,
    /// The GPUs to split the model's tensors over. More than one needs vLLM
    #[arg(long, default_value = "1", value_name = "N")]
    pub gpus: u32,
    #[command(flatten)]
    pub vllm: VllmArgs,
    /// For the deployer: start the engine ready for a pool's adapters
    #[arg(long, hide = true)]
    pub takes_adapters: bool,
    /// For the deployer: the GPUs that the engine takes
    #[arg(long, hide = true, value_delimiter = ',')]
    gpu_indexes: Vec<usize>,
    /// For the deployer: the memory that the engine may take on each GPU
    #[arg(long, hide = true)]
    engine_memory_mib: Option<u32>,
    /// For the deployer: the engine runs in another container, which shares this folder
    #[arg(long, hide = true)]
    pub engine_volume: Option<PathBuf>,
    /// For the deployer: that container has GPUs
    #[arg(long, hide = true, requires = "engine_volume")]
    engine_has_gpus: bool,
    /// For the deployer: the replica spans this many consecutive pods of a StatefulSet
    #[arg(long, hide = true, requires = "pod_name", value_parser = clap::value_parser!(u32).range(2..))]
    nodes: Option<u32>,
    #[arg(long, hide = true)]
    pod_name: Option<String>,
}

/// Where an external engine runs.
pub struct Placement {
    pub memory: Memory,
    pub environment: Vec<(&'static str, String)>,
    /// The first of its GPUs, if it is this process's child and has any.
    gpu: Option<Gpu>,
}

impl EngineArgs {
    /// A StatefulSet's pod is named after the set and its index, and its Service has the set's name.
    pub fn nodes(&self) -> anyhow::Result<Option<Nodes>> {
        let Some((count, name)) = self.nodes.zip(self.pod_name.as_ref()) else { return Ok(None) };
        let parts = name.rsplit_once('-').and_then(|(set, index)| Some((set, index.parse::<u32>().ok()?)));
        let (set, index) = parts.context("--pod-name: it does not end with an index")?;
        Ok(Some(Nodes { count, rank: index % count, first_host: format!("{set}-{}.{set}", index - index % count) }))
    }

    /// Returns the GPUs of a child. It is quick, so call it before a download to fail early.
    pub fn own_gpus(&self, model: &ModelArgs) -> anyhow::Result<Vec<Gpu>> {
        if self.engine_volume.is_some() {
            return Ok(Vec::new());
        }
        let mut gpus = match self.gpu_indexes.as_slice() {
            [] => model.device.device.gpus().context("--device")?,
            chosen => Gpu::all()?.into_iter().filter(|gpu| chosen.contains(&gpu.index)).collect(),
        };
        let (wanted, found) = (self.gpus as usize, gpus.len());
        ensure!(wanted == 1 || wanted <= found, "--gpus: it needs {wanted}, and --device gives {found}");
        gpus.truncate(wanted);
        Ok(gpus)
    }

    /// Call this once the reward model is on `device`, since the engine gets what that leaves.
    pub fn place(&self, model: &ModelArgs, gpus: &[Gpu], device: &Device) -> anyhow::Result<Placement> {
        let of_free = f64::from(model.cache.kv_cache_percent) / 100.0;
        let memory = match (device, self.engine_memory_mib) {
            _ if self.engine_has_gpus => Memory::ShareOfGpu(of_free),
            (Device::Cuda(cuda), mib) => {
                let bytes = mib.map_or(of_free * cuda.free_bytes()? as f64, |mib| (u64::from(mib) << 20) as f64);
                Memory::ShareOfGpu(bytes / cuda.gpu().memory_bytes as f64)
            }
            _ => Memory::CacheBytes(u64::from(model.cache.kv_cache_mib.unwrap_or(CACHE_MIB_ON_A_CPU)) << 20),
        };
        // Our indexes count only the GPUs that this process can see.
        let visible = std::env::var(VISIBLE_GPUS).unwrap_or_default();
        let name = |gpu: &Gpu| visible.split_terminator(',').nth(gpu.index).map_or(gpu.index.to_string(), String::from);
        let names = Vec::from_iter(gpus.iter().map(name)).join(",");
        let environment = Vec::from_iter(self.engine_volume.is_none().then_some((VISIBLE_GPUS, names)));
        Ok(Placement { memory, environment, gpu: gpus.first().cloned() })
    }

    /// Call this once the engine has started. `own` is what the reward model runs on.
    pub fn hardware(&self, placement: &Placement, own: Hardware, kernels: String) -> Hardware {
        let gpu = match (&placement.gpu, &self.engine_volume) {
            (Some(gpu), _) => (gpu.name.clone(), gpu.memory_bytes as u64),
            (None, Some(volume)) if self.engine_has_gpus => listed_gpu(volume).unwrap_or(("GPU".into(), 0)),
            _ => return Hardware { kernels, ..own },
        };
        let (gpu_name, gpu_memory_bytes) = gpu;
        Hardware { device: gpu_name.clone(), kernels, threads: 0, gpu_name, gpu_count: self.gpus, gpu_memory_bytes }
    }
}

fn listed_gpu(volume: &Path) -> Option<(String, u64)> {
    let listed = std::fs::read_to_string(volume.join(GPUS_FILE)).ok()?;
    let (name, mib) = listed.lines().next()?.rsplit_once(',')?;
    Some((name.to_owned(), mib.trim().parse::<u64>().ok()? << 20))
}
