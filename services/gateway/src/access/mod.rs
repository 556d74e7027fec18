//! Authentication, authorization and rate limiting.

mod audit;
mod grpc;
mod keyring;
mod roles;
mod store;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use gauntlet_bus::{Bus, Counts};
use gauntlet_db::Location;
use gauntlet_proto::v1::ApiKey;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::{credentials, is_grpc, now_millis, refusal};
pub use keyring::Keyring;
use tonic::{Code, Status};

const MINUTE_MILLIS: u64 = 60_000;

#[derive(Clone, clap::Args)]
#[group(id = "access")]
pub struct Args {
    /// An admin key that is never stored, for creating the first keys or regaining access. Set it in the environment
    #[arg(long, env = "GAUNTLET_ADMIN_KEY", hide_env_values = true, value_name = "SECRET")]
    pub admin_key: Option<String>,
    /// The most requests that one key may make in a minute
    #[arg(long, env = "GAUNTLET_RATE_LIMIT", default_value = "30000", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub rate_limit: u32,
    /// The URL template for the console's trace links, such as https://jaeger.example.com/trace/{trace_id}
    #[arg(long, env = "GAUNTLET_TRACE_URL", value_name = "URL", value_parser = trace_url)]
    pub trace_url: Option<String>,
}

fn trace_url(text: &str) -> Result<String, &'static str> {
    let is_web = text.starts_with("https://") || text.starts_with("http://");
    let is_valid = text.is_empty() || is_web && text.contains("{trace_id}");
    is_valid.then(|| text.into()).ok_or("expected an http(s) address that holds {trace_id}")
}

pub struct Access {
    pub keyring: Keyring,
    store: store::Store,
    requests: Counts,
    rate_limit: u32,
    trace_url: String,
}

impl Access {
    /// `on_keys` is called before any call that needs a key is served, and may be called again.
    pub async fn open(
        args: &Args,
        database: &Location,
        bus: &Bus,
        on_keys: impl Fn() + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let admin_key = args.admin_key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        admin_key.iter().try_for_each(|key| credentials::check_secret("GAUNTLET_ADMIN_KEY", key))?;
        let store = store::Store::open(database).await?;
        let keyring = Keyring::open(store.clone(), admin_key, bus.signal("keys"), Box::new(on_keys)).await?;
        Ok(Arc::new(Self {
            keyring,
            store,
            requests: Counts::new(bus.clone(), "requests"),
            rate_limit: args.rate_limit,
            trace_url: args.trace_url.clone().unwrap_or_default(),
        }))
    }

    async fn serve(&self, mut request: Request, next: Next) -> Result<Response, Status> {
        let key = self.keyring.identify(credentials::bearer(request.headers())).await?;
        if self.keyring.is_in_use() {
            self.count(&key).await?;
        }
        let caller = Caller::holding(self.keyring.is_in_use().then(|| key.clone()));
        caller.write(request.headers_mut());
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(key.clone());

        let (path, rule) = (request.uri().path().to_owned(), roles::Rule::of(request.uri().path()));
        let call = async |request| match rule.check(&path, key.role()) {
            Ok(()) => unless_turned_away(next.run(request).await),
            Err(status) => Err(status),
        };
        match gauntlet_proto::method(&path).filter(|_| rule.is_audited) {
            Some(method) => audit::record(&self.store, &key, &method, request, call).await,
            None => call(request).await,
        }
    }

    async fn count(&self, key: &ApiKey) -> Result<(), Status> {
        let (now, limit) = (now_millis() as u64, self.rate_limit);
        if self.requests.add(&key.id, now / MINUTE_MILLIS).await <= limit.into() {
            return Ok(());
        }
        let seconds = (MINUTE_MILLIS - now % MINUTE_MILLIS).div_ceil(1000);
        Err(Status::resource_exhausted(format!("a key may make {limit} requests a minute: try again in {seconds} s")))
    }
}

/// Turns an upstream's "unauthenticated" into UNAVAILABLE. The caller's key was already accepted, so it is the
/// gateway's own token that was refused.
fn unless_turned_away(response: Response) -> Result<Response, Status> {
    let code = Status::from_header_map(response.headers()).map(|status| status.code());
    if response.status() != StatusCode::UNAUTHORIZED && code != Some(Code::Unauthenticated) {
        return Ok(response);
    }
    let message = format!("the platform's services do not all have the same {}", credentials::TOKEN);
    tracing::error!(message);
    Err(Status::unavailable(message))
}

pub async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let grpc = is_grpc(request.headers());
    access.serve(request, next).await.unwrap_or_else(|status| refusal(grpc, status))
}
