//! A client's side of OpenAI's API, as OpenAI, vLLM, SGLang, llama.cpp and LiteLLM really speak it.
//!
//! This crate does no I/O, because its users need different behaviour there: the relay to an endpoint waits for a busy
//! server, while the stress tester must report it.

mod chunk;
mod quirks;
mod refusal;
mod roles;
mod stream;

pub use chunk::{Choice, Chunk, Timings, Usage};
pub use quirks::Quirks;
pub use refusal::{Refusal, says_out_of_memory};
pub use stream::EventStream;

/// The response had a successful status, but did not deliver a complete reply.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The server's own message.
    #[error("{0}")]
    Server(String),
    #[error("{0}")]
    Malformed(String),
    #[error("the stream ended before the reply did")]
    Dropped,
}
