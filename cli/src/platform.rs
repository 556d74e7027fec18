//! Every service in this process. Each listens on a loopback port of its own and calls the others over gRPC,
//! exactly as separate processes do.

use std::fs::{self, File, TryLockError};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use gauntlet_artifacts::Store;
use gauntlet_spine::bind;
use gauntlet_spine::client::Channel;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub const ANY_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args)]
pub struct PlatformArgs {
    /// Where records, artifacts and logs are kept [default: ~/.local/share/gauntlet]
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    pub ranking: gauntlet_ranking::Args,
    #[command(flatten)]
    stress: gauntlet_stress::Config,
    #[command(flatten)]
    device: gauntlet_deployer::DeviceArgs,
    #[command(flatten)]
    endpoints: gauntlet_deployer::EndpointArgs,
    #[command(flatten)]
    intake: gauntlet_intake::Args,
}

/// A data folder that no other platform is using.
pub struct DataFolder {
    pub path: PathBuf,
    _lock: File,
}

impl PlatformArgs {
    pub fn lock_data(&self) -> anyhow::Result<DataFolder> {
        let default = || Some(dirs::data_local_dir()?.join("gauntlet"));
        let path = self.data.clone().or_else(default).context("there is no home folder: give --data")?;
        let lock = fs::create_dir_all(&path).and_then(|()| File::create(path.join("lock")));
        let lock = lock.with_context(|| format!("--data: cannot use {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(DataFolder { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another gauntlet is using {}: stop it, or give another --data", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    pub fn rules(&self) -> anyhow::Result<gauntlet_ranking::Rules> {
        let rules = self.ranking.rules()?;
        rules.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        Ok(rules)
    }
}

pub struct Platform {
    pub address: SocketAddr,
    services: JoinSet<anyhow::Result<()>>,
    stop: CancellationToken,
}

async fn private_port() -> anyhow::Result<(TcpListener, Channel)> {
    let listener = bind(ANY_PORT).await?;
    let channel = Channel::new(&listener.local_addr()?.to_string())?;
    Ok((listener, channel))
}

impl Platform {
    pub async fn start(
        args: &PlatformArgs,
        data: &DataFolder,
        rules: gauntlet_ranking::Rules,
        listen: &str,
        max_faults: Option<u32>,
    ) -> anyhow::Result<Self> {
        let mut pipeline = args.intake.config(|warning| eprintln!("warning: {warning}"))?;
        pipeline.max_faults = max_faults.unwrap_or(pipeline.max_faults);
        let (public, gpus) = (bind(listen).await?, args.device.gpus()?);
        let (intake_port, intake) = private_port().await?;
        let (quantizer_port, quantizer) = private_port().await?;
        let (deployer_port, deployer) = private_port().await?;
        let (stress_port, stress) = private_port().await?;
        let (ranking_port, ranking) = private_port().await?;
        let (address, stop, mut services) = (public.local_addr()?, CancellationToken::new(), JoinSet::new());

        services.spawn(gauntlet_quantizer::server(Store::new(&data.path)).serve(quantizer_port, stop.clone()));
        services.spawn(gauntlet_stress::server(&args.stress, &deployer).serve(stress_port, stop.clone()));

        let replica_command = vec![std::env::current_exe()?.into(), "serve".into()];
        let config = gauntlet_deployer::Config {
            endpoints: args.endpoints.clone(),
            gpus,
            data: data.path.clone(),
            replica_command,
        };
        services.spawn(gauntlet_deployer::serve(config, deployer_port, stop.clone()));

        let upstreams = gauntlet_intake::Upstreams {
            quantizer: quantizer.clone(),
            deployer: deployer.clone(),
            stress: stress.clone(),
        };
        services.spawn(gauntlet_intake::serve(data.path.clone(), upstreams, pipeline, intake_port, stop.clone()));

        let upstreams = gauntlet_ranking::Upstreams {
            intake: intake.clone(),
            quantizer: quantizer.clone(),
            deployer: deployer.clone(),
        };
        services.spawn(gauntlet_ranking::serve(data.path.clone(), rules, upstreams, ranking_port, stop.clone()));

        let upstreams = gauntlet_gateway::Upstreams { intake, quantizer, deployer, stress, ranking };
        services.spawn(gauntlet_gateway::server(upstreams).serve(public, stop.clone()));
        Ok(Self { address, services, stop })
    }

    /// Does `work`, unless a service ends first, and then stops every service and replica.
    pub async fn during<T>(mut self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let mut result = tokio::select! {
            result = work => result,
            Some(ended) = self.services.join_next() => ended?.and(Err(anyhow!("a service has ended"))),
        };
        self.stop.cancel();
        while let Some(ended) = self.services.join_next().await {
            // A service's own error is the root cause of whatever its clients saw.
            if let Err(error) = ended? {
                result = Err(error);
            }
        }
        result
    }
}
