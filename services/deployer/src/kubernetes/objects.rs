//! The namespace's objects of one kind, as JSON: read from a watched copy, written through the API server.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use gauntlet_bus::Signal;
use kube::api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

const DELETION_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub type Object = Arc<DynamicObject>;

pub struct Objects {
    api: Api<DynamicObject>,
    kind: ApiResource,
    namespace: String,
    copy: Store<DynamicObject>,
    _watch: AbortOnDropHandle<()>,
}

/// What was last written of an object, and the version that this gave it.
#[derive(Default)]
pub struct Written(Option<(DynamicObject, Option<String>)>);

impl Objects {
    /// Follows those that have `labels`, and raises `changed` at each change.
    pub fn watch<Kind: Resource<DynamicType = ()>>(client: &Client, labels: &str, changed: &Signal) -> Self {
        let kind = ApiResource::erase::<Kind>(&());
        let (api, writer) = (Api::default_namespaced_with(client.clone(), &kind), Writer::new(kind.clone()));
        let (copy, changed, name) = (writer.as_reader(), changed.clone(), kind.plural.clone());
        let events = watcher(api.clone(), watcher::Config::default().labels(labels)).default_backoff();
        let events = events.modify(|object: &mut DynamicObject| object.metadata.managed_fields = None).reflect(writer);
        let watch = tokio::spawn(events.for_each(move |event| {
            match event {
                Ok(_) => changed.raise(),
                Err(error) => tracing::warn!(%error, "cannot watch the {name}"),
            }
            std::future::ready(())
        }));
        Self { api, kind, namespace: client.default_namespace().into(), copy, _watch: AbortOnDropHandle::new(watch) }
    }

    pub async fn listed(&self) {
        // This fails only once the watch has been dropped, and that lasts as long as `self`.
        _ = self.copy.wait_until_ready().await;
    }

    pub fn get(&self, name: &str) -> Option<Object> {
        self.copy.get(&ObjectRef::new_with(name, self.kind.clone()).within(&self.namespace))
    }

    pub fn filter(&self, is_wanted: impl Fn(&DynamicObject) -> bool) -> Vec<Object> {
        self.copy.state_filter(is_wanted)
    }

    /// Returns the one that was there already, if any.
    pub async fn create_if_absent(&self, wanted: &DynamicObject) -> kube::Result<Option<Object>> {
        let name = wanted.name_any();
        if let Some(found) = self.get(&name) {
            return Ok(Some(found));
        }
        // The copy may be behind, and lacks an object whose labels were taken off.
        if let Some(found) = self.api.get_opt(&name).await? {
            return Ok(Some(found.into()));
        }
        unless_raced(self.api.create(&PostParams::default(), wanted).await).map(|_| None)
    }

    /// Makes the object `wanted`, unless neither has changed since it was `written`. It is replaced whole, since a
    /// patch would leave what someone else had added.
    pub async fn enforce(&self, wanted: DynamicObject, written: &mut Written) -> kube::Result<()> {
        let Some(found) = self.create_if_absent(&wanted).await? else { return Ok(()) };
        let is_as_written = written.0.as_ref().is_some_and(|it| it.0 == wanted && it.1 == found.resource_version());
        if is_as_written || found.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        // Controllers keep their own notes in the metadata.
        let mut whole = DynamicObject { metadata: found.metadata.clone(), ..wanted.clone() };
        whole.labels_mut().extend(wanted.labels().clone());
        whole.annotations_mut().extend(wanted.annotations().clone());
        let replaced = unless_raced(self.api.replace(&wanted.name_any(), &PostParams::default(), &whole).await)?;
        written.0 = replaced.map(|replaced| (wanted, replaced.resource_version()));
        Ok(())
    }

    /// Returns when it has gone, which is after its pods, or else after `patience`, as when their node is dead.
    pub async fn delete(&self, name: &str, patience: Duration) -> kube::Result<()> {
        let deadline = Instant::now() + patience;
        let mut remains = self.api.delete_opt(name, &DeleteParams::foreground()).await?.is_some();
        while remains && Instant::now() < deadline {
            sleep(DELETION_POLL_INTERVAL).await;
            remains = self.api.get_opt(name).await?.is_some();
        }
        if remains {
            self.api.delete_opt(name, &DeleteParams::background()).await?;
        }
        Ok(())
    }

    /// Deletes this very object, and not a later one of its name.
    pub async fn discard(&self, object: &DynamicObject) -> kube::Result<()> {
        let only =
            DeleteParams::background().preconditions(Preconditions { uid: object.uid(), resource_version: None });
        unless_raced(self.api.delete_opt(&object.name_any(), &only).await).map(drop)
    }
}

/// Whoever won the race has changed the object, and the watch will say so.
fn unless_raced<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_already_exists() => Ok(None),
        other => other.map(Some),
    }
}
