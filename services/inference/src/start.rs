//! From the flags of `serve` to the tenants that a replica serves.

use std::sync::Arc;

use anyhow::ensure;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_diagnostics::selftest::open_tested;
use gauntlet_hub::OnDownload;
use gauntlet_proto::v1::ChatSettings;

use crate::adapters::Adapters;
use crate::external::{self, ModelFiles, POOL_ADAPTER_RANK, Running};
use crate::pool::Pool;
use crate::replica::Replica;
use crate::serve_args::ServeArgs;
use crate::tenants::{Others, Tenants};

pub async fn native(
    args: &ServeArgs,
    defaults: Option<ChatSettings>,
    on_download: OnDownload,
) -> anyhow::Result<Tenants> {
    let (model, gpu, requests) = (args.model.clone(), args.model.device.gpu()?, args.max_requests as usize);
    let models = model.fetch(Profile::None, on_download).await?;
    let adapters = Adapters::new(models.first(), args.store.clone(), args.adapter_memory_mib);
    let start = move || model.start(&open_tested(&model.device, gpu)?, &models, defaults, requests);
    tenants(args, tokio::task::spawn_blocking(start).await??, adapters).await
}

/// Puts the engine in `running` as soon as it has been launched, so that the caller can stop it whatever follows. It
/// returns no tenants on a node that only helps another to serve.
pub async fn external(
    args: &ServeArgs,
    defaults: Option<ChatSettings>,
    on_download: OnDownload,
    running: &mut Option<Running>,
) -> anyhow::Result<Option<Tenants>> {
    let ServeArgs { model, engine, .. } = args;
    let (gpus, files) = (engine.own_gpus(model)?, ModelFiles::fetch(model, on_download.clone()).await?);
    let reward = model.fetch_reward(files.known().map_or(Profile::None, |it| it.profile), on_download).await?;
    let mut adapters = Adapters::new(files.known(), args.store.clone(), args.adapter_memory_mib);
    adapters.max_rank = highest_rank(args, &adapters).await?;
    let request = external::Request { args: engine, model, files, reward, gpus, adapter_rank: adapters.max_rank };
    let (launched, classifier) = Running::launch(request)?;
    let running = running.insert(launched);
    if engine.nodes()?.is_some_and(|nodes| nodes.rank > 0) {
        return Ok(None);
    }
    let base = running.replica((engine, model), classifier, defaults, args.max_requests as usize).await?;
    tenants(args, base, adapters).await.map(Some)
}

/// An external engine must be told as it starts how large its adapters will be.
async fn highest_rank(args: &ServeArgs, adapters: &Adapters) -> anyhow::Result<Option<usize>> {
    let mut highest = args.pool.as_ref().filter(|_| args.engine.takes_adapters).map(|_| POOL_ADAPTER_RANK);
    if let Some(key) = &args.adapter_artifact {
        let (folder, _held) = adapters.find_artifact(key).await?;
        highest = Some(adapters.read(&folder).await?.0.highest_rank());
    }
    for (name, folder) in &args.adapters {
        let (weights, _) = adapters.read(folder).await.map_err(|error| of_named_adapter(error, name))?;
        highest = highest.max(Some(weights.highest_rank()));
    }
    Ok(highest)
}

fn of_named_adapter(error: anyhow::Error, name: &str) -> anyhow::Error {
    let can_merge = matches!(error.downcast_ref(), Some(gauntlet_checkpoint::Error::CannotShare(_)));
    let hint = if can_merge { " (to serve it merged, give it as the model)" } else { "" };
    error.context(format!("--adapter {name}{hint}"))
}

async fn tenants(args: &ServeArgs, mut base: Replica, adapters: Adapters) -> anyhow::Result<Tenants> {
    if let Some(key) = &args.adapter_artifact {
        base = base.for_tenant(base.defaults.clone(), Some(adapters.load_artifact(&base.engine, key).await?));
    }
    let (base, mut named) = (Arc::new(base), Vec::<(String, _)>::new());
    for (name, folder) in &args.adapters {
        let is_taken = *name == base.model || named.iter().any(|(other, _)| other == name);
        ensure!(!is_taken, "--adapter: the name {name} is taken");
        let adapter = adapters.load(&base.engine, folder).await.map_err(|error| of_named_adapter(error, name))?;
        named.push((name.clone(), Arc::new(base.for_tenant(base.defaults.clone(), Some(adapter)))));
    }
    let others = match &args.pool {
        Some(id) => Others::Pool(Arc::new(Pool::new(id.clone(), base.clone(), adapters))),
        None if named.is_empty() => Others::None,
        None => Others::Named(named),
    };
    Ok(Tenants { base, others })
}
