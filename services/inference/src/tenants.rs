//! Finds whose settings, queue and adapter a request is served with.

use std::sync::Arc;

use axum::http::HeaderMap;
use gauntlet_spine::deployment_id::{DEPLOYMENT_HEADER, not_here};
use tonic::Status;

use crate::pool::Pool;
use crate::replica::Replica;

pub struct Tenants {
    /// It serves every request, unless there are `others`.
    pub base: Arc<Replica>,
    pub others: Others,
}

pub enum Others {
    None,
    /// The adapters of `--adapter`, which requests choose by name.
    Named(Vec<(String, Arc<Replica>)>),
    /// The deployments of a pool. The base itself serves nobody.
    Pool(Arc<Pool>),
}

impl Tenants {
    /// `name` is what the request has in `field`. The platform's own calls name their deployment in a header instead.
    pub fn find(&self, headers: &HeaderMap, field: &str, name: &str) -> Result<Arc<Replica>, Status> {
        let unknown = || Status::not_found(format!("{field}: must be one of: {:.500}", self.names().join(", ")));
        match (&self.others, headers.get(DEPLOYMENT_HEADER)) {
            (Others::None, _) => Ok(self.base.clone()),
            (Others::Named(_), _) if name.is_empty() || name == self.base.model => Ok(self.base.clone()),
            (Others::Named(all), _) => all.iter().find(|it| it.0 == name).map(|it| it.1.clone()).ok_or_else(unknown),
            (Others::Pool(pool), Some(id)) => pool.get(id.to_str().unwrap_or_default()).ok_or_else(not_here),
            (Others::Pool(pool), None) => {
                let only = || <[_; 1]>::try_from(pool.all()).ok().map(|[(_, only)]| only);
                pool.get(name).or_else(only).ok_or_else(unknown)
            }
        }
    }

    /// As [`Self::find`], for a JSON body that names its `model`. A malformed body is left for the route to refuse.
    pub fn find_model(&self, headers: &HeaderMap, body: &[u8]) -> Result<Arc<Replica>, Status> {
        #[derive(Default, serde::Deserialize)]
        struct Named {
            model: String,
        }
        let is_needed = !matches!(self.others, Others::None) && !headers.contains_key(DEPLOYMENT_HEADER);
        let Named { model } = is_needed.then(|| serde_json::from_slice(body).ok()).flatten().unwrap_or_default();
        self.find(headers, "model", &model)
    }

    /// Everyone who is served, each with the name that requests give.
    pub fn all(&self) -> Vec<(String, Arc<Replica>)> {
        let base = (self.base.model.clone(), self.base.clone());
        match &self.others {
            Others::None => vec![base],
            Others::Named(all) => [base].into_iter().chain(all.iter().cloned()).collect(),
            Others::Pool(pool) => pool.all(),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.all().into_iter().map(|(name, _)| name).collect()
    }
}
