//! What every service shares: the server and client stacks, one trace across them, metrics and shutdown.

pub mod caller;
mod channel;
pub mod client;
mod connections;
pub mod credentials;
pub mod deployment_id;
pub mod disk;
pub mod hardware;
mod http_error;
pub mod jobs;
mod layers;
pub mod memory;
pub mod metrics;
pub mod names;
pub mod openai;
pub mod out_of_memory;
pub mod process;
pub mod replicas;
pub mod reply_id;
mod server;
pub mod streams;
pub mod trace;

pub use http_error::HttpError;
pub use layers::deadline::grpc_timeout;
pub use layers::{is_grpc, refusal};
pub use server::{DRAIN_TIMEOUT, ListenArgs, Server, bind, is_loopback};

/// The largest request that any server reads.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;

/// Milliseconds since the Unix epoch, which is how records keep time.
pub fn now_millis() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// The delay before a retry. It is `first` after one failure, and doubles with each further one, up to a minute.
pub fn back_off(first: std::time::Duration, failures: u32) -> std::time::Duration {
    (first * (1 << failures.saturating_sub(1).min(16))).min(std::time::Duration::from_secs(60))
}
