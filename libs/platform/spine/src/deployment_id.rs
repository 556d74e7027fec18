//! How a deployment's id reaches a replica, so that it can refuse the calls that are meant for another deployment.

use http::HeaderMap;
use tonic::Status;
use tonic::metadata::MetadataValue;

/// The environment variable that tells a replica which deployment it belongs to. A pool's replica has none.
pub const DEPLOYMENT_VARIABLE: &str = "GAUNTLET_DEPLOYMENT";

/// The request header that names the deployment which a call is meant for.
pub const DEPLOYMENT_HEADER: &str = "gauntlet-deployment";

/// The response header that marks a refusal as [`not_here`].
pub(crate) const NOT_HERE_HEADER: &str = "gauntlet-not-here";

/// The refusal of a call for a deployment that this replica does not serve.
pub fn not_here() -> Status {
    let mut status = Status::unavailable("the replica was replaced; try again");
    status.metadata_mut().insert(NOT_HERE_HEADER, MetadataValue::from_static("1"));
    status
}

/// Whether these are the headers of that refusal. The call did no work, so it is safe to make it elsewhere.
pub fn is_not_here(headers: &HeaderMap) -> bool {
    headers.contains_key(NOT_HERE_HEADER)
}
