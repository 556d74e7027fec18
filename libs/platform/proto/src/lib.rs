//! The contracts in `protos/`, compiled. They are the only coupling between services.

pub mod fields;
pub mod json;
mod messages;
pub mod paging;

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MethodDescriptor};
pub use prost_types::{Struct, Timestamp};

pub mod v1 {
    tonic::include_proto!("gauntlet.v1");
}

/// The name of the leaderboard that people's votes make.
pub const HUMAN_BOARD: &str = "human";
/// The name of the leaderboard of people's votes, corrected by the judge's predictions.
pub const COMBINED_BOARD: &str = "combined";
/// An alias for the leaderboard of the platform's current judge.
pub const JUDGE_BOARD: &str = "judge";

/// An API key's secret is this prefix, then the key's id, `_` and 64 random digits.
pub const SECRET_PREFIX: &str = "gauntlet_";

/// The id in an API key's secret. Any other text is returned as it is.
pub fn key_id(text: &str) -> &str {
    let parts = text.strip_prefix(SECRET_PREFIX).and_then(|rest| rest.split_once('_'));
    parts.filter(|(_, digits)| digits.len() == 64).map_or(text, |(id, _)| id)
}

/// Normalizes a name for comparison. Two names mean the same person if the results are equal.
pub fn person(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn is_same_person(one: &str, other: &str) -> bool {
    person(one) == person(other)
}

/// Every contract as an encoded `FileDescriptorSet`, comments included.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.binpb"));
const BARE_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bare.binpb"));

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(BARE_DESCRIPTORS).expect("the build script wrote valid descriptors"));

/// Whether `path`, such as `/gauntlet.v1.IntakeService/GetSubmission`, names one of our RPCs.
pub fn is_method(path: &str) -> bool {
    method(path).is_some()
}

pub fn method(path: &str) -> Option<MethodDescriptor> {
    let (service, method) = path.trim_start_matches('/').split_once('/')?;
    POOL.get_service_by_name(service)?.methods().find(|known| known.name() == method)
}

/// An enum value as people read it: `SUBMISSION_STATUS_TORN_DOWN` is `torn_down`.
fn short_name(enum_name: &str, value_name: &str) -> String {
    let words_in_prefix = enum_name.chars().filter(char::is_ascii_uppercase).count();
    value_name.splitn(words_in_prefix + 1, '_').last().unwrap_or(value_name).to_ascii_lowercase()
}
