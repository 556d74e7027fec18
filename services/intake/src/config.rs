//! What the operator decides.

use std::time::Duration;

use gauntlet_requests::Invalid;
use gauntlet_workflow::timeline::DEFAULT_MAX_FAULTS;

use crate::scorer;

const DEFAULT_QUOTA: u32 = 20;

#[derive(Clone, clap::Args)]
#[group(id = "intake")]
pub struct Args {
    /// The pending and live submissions that one developer may have [default: 20, and no limit under `run`]
    #[arg(long, env = "GAUNTLET_QUOTA", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub quota: Option<u32>,
    /// The submissions that may be pending at once, from all developers
    #[arg(long, env = "GAUNTLET_MAX_PENDING", default_value = "1000", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_pending: u32,
    /// The largest weights that a model or reward model may have, as submitted
    #[arg(long, env = "GAUNTLET_MAX_MODEL_MIB", default_value = "262144", value_name = "MIB")]
    max_model_mib: u32,
    /// How long an inactive submission keeps its replica
    #[arg(long, env = "GAUNTLET_TEARDOWN_GRACE", default_value = "3600", value_name = "SECONDS")]
    teardown_grace: u32,
    #[command(flatten)]
    safety: scorer::Args,
}

pub struct Config {
    /// How often the platform may fail one stage before that is given up.
    pub max_faults: u32,
    /// Whether scores that another scorer gave are measured again at the start.
    pub rescores_safety: bool,
    pub quota: u32,
    pub(crate) max_pending: u32,
    pub(crate) max_model_mib: u32,
    pub(crate) teardown_grace: Duration,
    pub(crate) safety: Option<scorer::Method>,
}

impl Args {
    pub fn config(&self, warn: impl Fn(&str)) -> Result<Config, Invalid> {
        Ok(Config {
            max_faults: DEFAULT_MAX_FAULTS,
            rescores_safety: true,
            quota: self.quota.unwrap_or(DEFAULT_QUOTA),
            max_pending: self.max_pending,
            max_model_mib: self.max_model_mib,
            teardown_grace: Duration::from_secs(self.teardown_grace.into()),
            safety: self.safety.method(warn)?,
        })
    }
}
