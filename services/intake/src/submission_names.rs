//! A name belongs to the developer who first used it, so that nobody else's model can pass for its next version.

use gauntlet_proto::is_same_person;
use gauntlet_proto::v1::SubmissionSpec;

use crate::error::Error;
use crate::spec::default_name;
use crate::store::Store;

/// Refuses a chosen name that belongs to another developer. A default name, taken from the model, gets the developer's
/// name as a prefix instead, since two people may well submit the same repo, or a `checkpoint-500` each.
pub async fn claim(store: &Store, spec: &mut SubmissionSpec, is_chosen: bool) -> Result<(), Error> {
    if !is_chosen && other_owner(store, spec).await?.is_some() {
        spec.name = default_name(&format!("{}-{}", spec.developer, spec.name));
    }
    match other_owner(store, spec).await? {
        Some(owner) => Err(Error::Denied(format!("name: {} is {owner}'s: choose another", spec.name))),
        None => Ok(()),
    }
}

/// An admin shares a name by submitting under it for another developer.
async fn other_owner(store: &Store, spec: &SubmissionSpec) -> Result<Option<String>, Error> {
    let earlier = store.under_any_case(&spec.name).await?;
    let owners = Vec::from_iter(earlier.into_iter().filter_map(|earlier| Some(earlier.spec?.developer)));
    let is_own = owners.iter().any(|owner| is_same_person(owner, &spec.developer));
    Ok(owners.into_iter().next().filter(|_| !is_own))
}
