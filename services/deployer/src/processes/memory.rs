//! Finds room for a replica that is about to start, and says whether a second would fit too.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use gauntlet_proto::v1::DeploymentSpec;
use procfs::{Current, Meminfo};

use super::placement::{Gpus, Need, Reservation};
use crate::gpu;
use crate::store::Desired;

pub struct Room {
    /// The flags that put the replica there.
    pub flags: Vec<String>,
    pub has_room_for_copy: bool,
    _reservation: Option<Reservation>,
}

/// The files that a replica is started with. The chat model's artifact comes first.
pub struct Files<'a> {
    pub artifacts: &'a [PathBuf],
    pub settings: Option<&'a Path>,
}

impl Room {
    pub fn on_cpu(files: &Files<'_>) -> anyhow::Result<Self> {
        let bytes = files.artifacts.iter().map(|folder| size_of(folder)).sum::<std::io::Result<u64>>()?;
        let available = Meminfo::current().ok().and_then(|memory| memory.mem_available);
        // Neither copy is loaded yet, and each needs about a quarter more than its weights.
        let has_room_for_copy = available.is_none_or(|available| available >= bytes * 5 / 2);
        Ok(Self { flags: vec!["--device=cpu".into()], has_room_for_copy, _reservation: None })
    }

    pub async fn on_gpus(gpus: &Gpus, program: &OsStr, desired: &Desired, files: &Files<'_>) -> anyhow::Result<Self> {
        let spec: &DeploymentSpec = &desired.spec;
        let need_of = async |artifacts| gpu::memory(program, files.settings, artifacts).await.map(|it| Need::of(&it));
        let (reservation, flags) = match files.artifacts {
            [model, reward @ ..] if spec.has_external_engine() => {
                let own = if reward.is_empty() { gpu::CONTEXT_BYTES >> 20 } else { need_of(reward).await?.least() };
                let place = gpus.place(Need::of_external(size_of(model)?, spec.gpu_count(), own), false)?;
                let indexes = Vec::from_iter(place.indexes.iter().map(usize::to_string)).join(",");
                let flags =
                    vec![format!("--gpu-indexes={indexes}"), format!("--engine-memory-mib={}", place.mib - own)];
                (place, flags)
            }
            artifacts => {
                let place = gpus.place(need_of(artifacts).await?, desired.is_scorer())?;
                let flags =
                    vec![format!("--device=cuda:{}", place.indexes[0]), format!("--kv-cache-mib={}", place.cache_mib)];
                (place, flags)
            }
        };
        Ok(Self { flags, has_room_for_copy: reservation.has_room_for_copy, _reservation: Some(reservation) })
    }
}

fn size_of(folder: &Path) -> std::io::Result<u64> {
    std::fs::read_dir(folder)?.map(|file| Ok(file?.metadata()?.len())).sum()
}
