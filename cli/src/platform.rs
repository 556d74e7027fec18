//! Every service in this process. Each listens on a loopback port of its own and calls the others over gRPC,
//! exactly as separate processes do.

use std::fs::{self, File, TryLockError};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use gauntlet_gateway::Access;
use gauntlet_spine::client::Channel;
use gauntlet_spine::{bind, credentials, trace};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

const ANY_PORT: &str = "127.0.0.1:0";
/// Someone is waiting, so the platform's faults are retried for seconds, not minutes.
const MAX_FAULTS_IN_ONE_JOB: u32 = 4;

#[derive(clap::Args)]
pub struct PlatformArgs {
    /// Where records, artifacts and logs are kept [default: ~/.local/share/gauntlet]
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Battles and retirement")]
    pub ranking: gauntlet_ranking::Args,
    #[command(flatten, next_help_heading = "Stress tests")]
    stress: gauntlet_stress::Config,
    #[command(flatten, next_help_heading = "Replicas")]
    deployer: gauntlet_deployer::Args,
    #[command(flatten, next_help_heading = "Intake and safety")]
    intake: gauntlet_intake::Args,
    #[command(flatten, next_help_heading = "The engine track")]
    campaigns: gauntlet_campaigns::Args,
    #[command(flatten, next_help_heading = "Storage")]
    folders: gauntlet_hub::FolderArgs,
    #[command(flatten)]
    database: gauntlet_db::Args,
    #[command(flatten)]
    bus: gauntlet_bus::Args,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
    #[command(flatten)]
    images: gauntlet_image::Args,
}

/// A data folder that no other platform is using.
pub struct DataFolder {
    pub path: PathBuf,
    _lock: File,
}

pub fn data_folder(given: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    given.or_else(|| Some(dirs::data_local_dir()?.join("gauntlet"))).context("there is no home folder: give --data")
}

impl PlatformArgs {
    pub fn lock_data(&self) -> anyhow::Result<DataFolder> {
        let path = data_folder(self.data.clone())?;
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

    pub async fn check_judge(&self) -> anyhow::Result<()> {
        if let (Some(judge), None) = (&self.ranking.judge, &self.ranking.judge_endpoint)
            && !gauntlet_hub::is_trained(judge)
        {
            gauntlet_intake::validate::check_reward_model(judge, None)
                .await
                .with_context(|| format!("--judge {judge}"))?;
        }
        Ok(())
    }

    /// Starts a platform to check a judge or a scorer. It holds no battles and rescores nothing in the data folder.
    pub async fn start_for_a_check(mut self) -> anyhow::Result<(Platform, Channel, DataFolder)> {
        self.ranking.battles = Some(0);
        self.start_privately(false).await
    }

    /// Starts a platform on a private port, with its log in a file. Also returns its gateway and its data folder's lock.
    pub async fn start_for_one_job(&self) -> anyhow::Result<(Platform, Channel, DataFolder)> {
        self.start_privately(true).await
    }

    async fn start_privately(&self, rescores_safety: bool) -> anyhow::Result<(Platform, Channel, DataFolder)> {
        let (mut rules, data) = (self.rules()?, self.lock_data()?);
        rules.serves_people = false;
        trace::init("platform", Some(File::options().create(true).append(true).open(data.path.join("platform.log"))?))?;
        let platform = Platform::start(self, &data, rules, Audience::OneJob { rescores_safety }).await?;
        let gateway = platform.gateway.clone();
        Ok((platform, gateway, data))
    }
}

/// Whom a platform serves.
pub enum Audience<'a> {
    /// Whoever can reach the address, with a key if it has any.
    Callers { listen: &'a str, access: &'a gauntlet_gateway::Args },
    /// This process, which someone is waiting for.
    OneJob { rescores_safety: bool },
}

pub struct Platform {
    pub address: SocketAddr,
    /// A channel to the gateway. On a platform for one job, it has an admin's rights.
    pub gateway: Channel,
    pub ranking: Channel,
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
        audience: Audience<'_>,
    ) -> anyhow::Result<Self> {
        credentials::invent_token();
        gauntlet_spine::disk::watch(&data.path);
        let mut pipeline = args.intake.config(|warning| eprintln!("warning: {warning}"))?;
        let (database, bus) = (args.database.location(&data.path)?, args.bus.connect()?);
        let gpus = args.deployer.gpus(std::env::current_exe()?).await?;
        let (artifacts, folders) = (args.artifacts.open(&data.path)?, args.folders.clone());
        if folders.is_given() {
            folders.confine()?;
        }
        let (listen, access) = match audience {
            // Once there are keys, callers may be other people, so they are confined to --model-folders.
            Audience::Callers { listen, access } => {
                (listen, Access::open(access, &database, &bus, move || drop(folders.confine())).await?)
            }
            Audience::OneJob { rescores_safety } => {
                (pipeline.max_faults, pipeline.rescores_safety) = (MAX_FAULTS_IN_ONE_JOB, rescores_safety);
                pipeline.quota = args.intake.quota.unwrap_or(u32::MAX);
                let own =
                    gauntlet_gateway::Args { admin_key: credentials::token()?, rate_limit: u32::MAX, trace_url: None };
                (ANY_PORT, Access::open(&own, &database, &bus, || {}).await?)
            }
        };
        let public = gauntlet_gateway::bind(listen, &access).await?;
        let (intake_port, intake) = private_port().await?;
        let (quantizer_port, quantizer) = private_port().await?;
        let (deployer_port, deployer) = private_port().await?;
        let (stress_port, stress) = private_port().await?;
        let (ranking_port, ranking) = private_port().await?;
        let (builder_port, builder) = private_port().await?;
        let (campaigns_port, campaigns) = private_port().await?;
        let (address, stop, mut services) = (public.local_addr()?, CancellationToken::new(), JoinSet::new());

        services.spawn(gauntlet_quantizer::server(artifacts.clone()).serve(quantizer_port, stop.clone()));
        let images = args.images.open(&data.path)?;
        services.spawn(
            gauntlet_builder::server(&data.path, &artifacts, images.clone(), None)?.serve(builder_port, stop.clone()),
        );
        services.spawn(
            gauntlet_stress::server(&args.stress, &deployer, Some(gauntlet_stress::Racer::Here(images)))
                .serve(stress_port, stop.clone()),
        );

        let replica_command = vec![std::env::current_exe()?.into(), "serve".into()];
        let config = gauntlet_deployer::Config {
            args: args.deployer.clone(),
            database: database.clone(),
            bus: bus.clone(),
            artifacts: artifacts.clone(),
            gpus,
            data: data.path.clone(),
            replica_command,
        };
        services.spawn(gauntlet_deployer::serve(config, deployer_port, stop.clone()));

        let machine = gauntlet_workflow::Machine::default();
        let upstreams = gauntlet_campaigns::Upstreams {
            builder,
            racer: stress.clone(),
            ranking: ranking.clone(),
            bus: bus.clone(),
        };
        let config = gauntlet_campaigns::Config {
            args: args.campaigns.clone(),
            database: database.clone(),
            artifacts,
            data: data.path.clone(),
            quota: pipeline.quota,
            max_faults: pipeline.max_faults,
            machine: machine.clone(),
        };
        services.spawn(gauntlet_campaigns::serve(config, upstreams, campaigns_port, stop.clone()));

        let upstreams = gauntlet_intake::Upstreams {
            machine,
            quantizer: quantizer.clone(),
            deployer: deployer.clone(),
            stress: stress.clone(),
            bus: bus.clone(),
        };
        services.spawn(gauntlet_intake::serve(database.clone(), upstreams, pipeline, intake_port, stop.clone()));

        let upstreams = gauntlet_ranking::Upstreams {
            intake: intake.clone(),
            campaigns: Some(campaigns.clone()),
            quantizer: quantizer.clone(),
            deployer: deployer.clone(),
            bus: bus.clone(),
        };
        services.spawn(gauntlet_ranking::serve(database, rules, upstreams, ranking_port, stop.clone()));

        let upstreams = gauntlet_gateway::Upstreams {
            intake,
            quantizer,
            deployer,
            stress,
            ranking: ranking.clone(),
            campaigns: Some(campaigns),
            bus,
        };
        services.spawn(gauntlet_gateway::serve(upstreams, access, gauntlet_spine::DRAIN_TIMEOUT, public, stop.clone()));
        Ok(Self { address, gateway: Channel::new(&address.to_string())?, ranking, services, stop })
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
