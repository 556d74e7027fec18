//! What an external engine is asked to serve, and what the replica needs of it in return.

use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use gauntlet_engine::external::ExternalModel;
use gauntlet_text::Tokenizer;

use super::process::{Launch, Workspace};

pub struct Plan<'a> {
    /// The model's folder, in the Hugging Face layout.
    pub model: &'a Path,
    pub architecture: &'a str,
    pub tokenizer: &'a Tokenizer,
    pub memory: Memory,
    pub gpus: u32,
    pub nodes: Option<Nodes>,
    /// The highest rank of the adapters that it must be ready for, if there may be any.
    pub adapter_rank: Option<usize>,
    pub workspace: &'a Workspace,
}

#[derive(Clone, Copy)]
pub enum Memory {
    /// On a CPU, the bytes of the KV cache.
    CacheBytes(u64),
    /// The share of each GPU's memory that the engine may take in all.
    ShareOfGpu(f64),
}

/// One node's part in a replica that spans several. Only the node of rank 0 takes requests.
#[derive(Clone)]
pub struct Nodes {
    pub count: u32,
    pub rank: u32,
    pub first_host: String,
}

pub struct Serving {
    pub version: String,
    /// The context length, which the engine may have shortened to fit its cache.
    pub context: usize,
}

/// All that differs between external engines.
pub trait ExternalEngine: ExternalModel {
    fn name(&self) -> &'static str;
    fn launch(&self, plan: &Plan<'_>) -> Launch;
    fn is_healthy(&self) -> BoxFuture<'_, bool>;
    fn serving(&self) -> BoxFuture<'_, anyhow::Result<Serving>>;
}

pub type SharedEngine = Arc<dyn ExternalEngine>;
