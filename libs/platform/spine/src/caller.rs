//! Tells a service whom the gateway is calling for. Only the platform can reach a service, so the service can trust
//! these headers.

use gauntlet_proto::v1::{ApiKey, Role};
use http::HeaderMap;
use prost::Message;
use tonic::metadata::{MetadataMap, MetadataValue};

const DEVELOPER: &str = "gauntlet-developer-bin";
const KEY: &str = "gauntlet-key-bin";

#[derive(Clone, Default)]
pub struct Caller {
    /// This is `None` when the caller is an admin or the platform itself, which may change anything.
    pub developer: Option<String>,
    /// This is `None` on a platform with no keys, and for the platform itself.
    pub key: Option<ApiKey>,
}

impl Caller {
    pub fn holding(key: Option<ApiKey>) -> Self {
        Self { developer: key.as_ref().filter(|key| key.role() != Role::Admin).map(|key| key.name.clone()), key }
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        let bytes = |header| request.metadata().get_bin(header).map(|value| value.to_bytes().unwrap_or_default());
        Self {
            developer: bytes(DEVELOPER).map(|name| String::from_utf8_lossy(&name).into_owned()),
            key: bytes(KEY).map(|key| ApiKey::decode(key).unwrap_or_default()),
        }
    }

    /// Sets the headers, and discards any values that the client sent.
    pub fn write(&self, headers: &mut HeaderMap) {
        for header in [DEVELOPER, KEY] {
            headers.remove(header);
        }
        headers.extend(self.metadata().into_headers());
    }

    /// Makes a request on this caller's behalf.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        tonic::Request::from_parts(self.metadata(), Default::default(), message)
    }

    fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        if let Some(name) = &self.developer {
            metadata.insert_bin(DEVELOPER, MetadataValue::from_bytes(name.as_bytes()));
        }
        if let Some(key) = &self.key {
            metadata.insert_bin(KEY, MetadataValue::from_bytes(&key.encode_to_vec()));
        }
        metadata
    }

    /// The name on the caller's key in lower case, which stays the same when a key is rotated. It is empty with no key.
    pub fn key_name(&self) -> String {
        self.key.as_ref().map(|key| gauntlet_proto::person(&key.name)).unwrap_or_default()
    }

    /// Returns the name on a developer's key. For any other caller it returns `claimed`, or "anonymous" if that is
    /// empty.
    pub fn name_or(&self, claimed: &str) -> String {
        self.developer.as_deref().unwrap_or(if claimed.is_empty() { "anonymous" } else { claimed }).into()
    }

    pub fn is_developer(&self) -> bool {
        self.developer.is_some()
    }
}
