//! The contracts in `protos/`, compiled. They are the only coupling between services.

pub mod json;
mod messages;
pub mod paging;

use std::sync::LazyLock;

use prost_reflect::DescriptorPool;
pub use prost_types::Timestamp;

pub mod v1 {
    tonic::include_proto!("gauntlet.v1");
}

/// The name of the leaderboard that people's votes make.
pub const HUMAN_BOARD: &str = "human";
/// Stands for the leaderboard of the platform's present judge.
pub const JUDGE_BOARD: &str = "judge";

/// Every contract as an encoded `FileDescriptorSet`, comments included.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.binpb"));

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build script wrote valid descriptors"));

/// Whether `path`, such as `/gauntlet.v1.IntakeService/GetSubmission`, names one of our RPCs.
pub fn is_method(path: &str) -> bool {
    let Some((service, method)) = path.trim_start_matches('/').split_once('/') else { return false };
    POOL.get_service_by_name(service).is_some_and(|service| service.methods().any(|known| known.name() == method))
}

/// An enum value as people read it: `SUBMISSION_STATUS_TORN_DOWN` is `torn_down`.
fn short_name(enum_name: &str, value_name: &str) -> String {
    let words_in_prefix = enum_name.chars().filter(char::is_ascii_uppercase).count();
    value_name.splitn(words_in_prefix + 1, '_').last().unwrap_or(value_name).to_ascii_lowercase()
}
