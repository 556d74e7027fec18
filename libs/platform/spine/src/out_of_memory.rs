//! gRPC has one code for a full queue and for a lack of memory, so a trailer tells them apart.

use tonic::Status;
use tonic::metadata::MetadataValue;

const REASON: &str = "gauntlet-reason";
const OUT_OF_MEMORY: &str = "out-of-memory";

pub fn mark(mut status: Status) -> Status {
    status.metadata_mut().insert(REASON, MetadataValue::from_static(OUT_OF_MEMORY));
    status
}

pub fn is_cause_of(status: &Status) -> bool {
    status.metadata().get(REASON).is_some_and(|reason| reason == OUT_OF_MEMORY)
}
