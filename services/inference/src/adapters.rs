//! Loads adapters beside a replica's chat model, each once, within a budget of memory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Context;
use gauntlet_artifacts::{Held, Key, Store};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{AdapterWeights, MANIFEST_FILE, Network, verify_artifact};
use gauntlet_engine::{Adapter, Engine};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::model::FetchedModel;

/// The replica cannot take a tenant that one of its own could serve.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoRoom(pub String);

pub struct LoadedAdapter {
    pub handle: Adapter,
    pub bytes: u64,
    /// `org/name@commit`, for an artifact whose source is on the hub.
    pub revision: Option<String>,
}

pub struct Adapters {
    /// It is `None` for a model that only another engine reads.
    base: Option<Arc<Network>>,
    /// The highest rank that the engine was started for, if it has such a limit.
    pub max_rank: Option<usize>,
    bytes_per_weight: u64,
    budget_bytes: u64,
    /// Where artifacts come from. Without a store, the deployer has put them in `artifacts`.
    store: Option<Store>,
    artifacts: PathBuf,
    /// The lock is held during a load, so only one adapter's unpacked weights are in memory at a time.
    loaded: Mutex<HashMap<PathBuf, Weak<LoadedAdapter>>>,
}

impl Adapters {
    pub fn new(base: Option<&FetchedModel>, store: Option<Store>, budget_mib: u32) -> Self {
        Self {
            base: base.map(|base| Arc::new(base.checkpoint.network().clone())),
            max_rank: None,
            // A GPU holds int8 factors in two bytes each, and one budget must suit either device.
            bytes_per_weight: if base.is_some_and(|base| base.profile == Profile::None) { 4 } else { 2 },
            budget_bytes: u64::from(budget_mib) << 20,
            store,
            artifacts: base.and_then(|base| base.checkpoint.folder().parent()).map(Path::to_owned).unwrap_or_default(),
            loaded: Mutex::default(),
        }
    }

    /// Returns the folder of an adapter's artifact, and what keeps it there.
    pub async fn find_artifact(&self, key: &str) -> anyhow::Result<(PathBuf, Option<Held>)> {
        let key: Key = key.parse()?;
        let Some(store) = &self.store else { return Ok((self.artifacts.join(key.to_string()), None)) };
        let held = store.hold(&key).await?;
        Ok((held.folder.clone(), Some(held)))
    }

    pub async fn load_artifact(&self, engine: &Engine, key: &str) -> anyhow::Result<Arc<LoadedAdapter>> {
        let load = async {
            let (folder, _held) = self.find_artifact(key).await?;
            self.load(engine, &folder).await
        };
        load.await.with_context(|| format!("the adapter's artifact {key}"))
    }

    /// Returns the adapter's weights, and its revision if it is an artifact whose source is on the hub.
    pub async fn read(&self, folder: &Path) -> anyhow::Result<(AdapterWeights, Option<String>)> {
        let base = self.base.clone().context("our own engine cannot read its base, so it must be merged with peft")?;
        let path = folder.to_owned();
        let read = move || {
            let manifest = path.join(MANIFEST_FILE).is_file().then(|| verify_artifact(&path)).transpose()?;
            anyhow::Ok((AdapterWeights::read(&path, &base)?, manifest.and_then(|it| it.source_revision)))
        };
        spawn_blocking(read).await?
    }

    pub async fn load(&self, engine: &Engine, folder: &Path) -> anyhow::Result<Arc<LoadedAdapter>> {
        let mut loaded = self.loaded.lock().await;
        loaded.retain(|_, adapter| adapter.strong_count() > 0);
        if let Some(adapter) = loaded.get(folder).and_then(Weak::upgrade) {
            return Ok(adapter);
        }
        let (weights, revision) = self.read(folder).await?;
        if let Some(most) = self.max_rank.filter(|&most| weights.highest_rank() > most) {
            return Err(NoRoom(format!("its rank is above the {most} that the shared engine takes")).into());
        }
        let bytes = weights.parameters() as u64 * self.bytes_per_weight;
        let taken: u64 = loaded.values().filter_map(Weak::upgrade).map(|adapter| adapter.bytes).sum();
        if taken + bytes > self.budget_bytes {
            let [needed, taken, budget] = [bytes, taken, self.budget_bytes].map(|bytes| bytes.div_ceil(1 << 20));
            let problem =
                format!("it needs {needed} MiB, and others take {taken} of the {budget} in --adapter-memory-mib");
            return Err(NoRoom(problem).into());
        }
        let handle = engine.load_adapter(weights).await.map_err(|error| match error {
            gauntlet_engine::Error::OutOfMemory => anyhow::Error::from(NoRoom(error.to_string())),
            other => other.into(),
        })?;
        let adapter = Arc::new(LoadedAdapter { handle, bytes, revision });
        loaded.insert(folder.to_owned(), Arc::downgrade(&adapter));
        Ok(adapter)
    }
}
