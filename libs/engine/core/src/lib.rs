//! The inference engine. One thread owns the models and repeats "schedule, run, sample".
//!
//! The [`scheduler`] and its [`cache`] touch no tensor. The [`models`] are written once, over the operations
//! of a [`Backend`].

mod adapter;
mod attention_metadata;
mod backend;
mod batch;
mod cache;
mod candidate_writer;
mod chat_model;
mod config;
mod decision_runner;
mod decisions;
mod delta_net;
mod engine;
mod error;
mod experts;
pub mod external;
mod external_request;
mod likelihood;
mod linear;
mod model_runner;
pub mod models;
mod norm;
mod output_processor;
mod prompt_lookup;
mod request;
mod sampler;
mod scheduler;
mod ticket;
mod watchdog;
mod worker;

pub use adapter::Adapter;
pub use attention_metadata::{AttentionMetadata, SharedPrefixGroup};
pub use backend::{Backend, CacheLayout, DeviceSampler, LoraUpdates, Output};
pub use batch::{AdapterId, BLOCK_TOKENS, Batch, BlockCopy, BlockId, KvTables, KvView, PLACEHOLDER, StateId, StateRun};
pub use cache::{CacheShape, blocks_for_any_prompt, blocks_needed, states_needed};
pub use config::EngineConfig;
pub use delta_net::{DeltaNetInputs, DeltaNetWeights, KEY_NORM_EPSILON, LEAST_LOG_DECAY};
pub use engine::{Engine, EngineLoad, ExternalGenerator, Generation, Generator};
pub use error::{Error, Fault, LoadError};
pub use experts::{Assignments, ExpertLinears};
pub use likelihood::LikelihoodQuery;
pub use linear::{Linear, LinearWeights, WeightParts};
pub use models::Decider;
pub use norm::NormWeights;
pub use request::{Event, FinishReason, GenerateRequest, Reasoning, SamplingParams, TokenScore, Usage};
pub use sampler::Sampler;
pub use ticket::{Ticket, Timing};

#[cfg(test)]
mod tests;
