//! What the operator decides, and the services that this one calls.

use std::path::PathBuf;

use gauntlet_spine::client::Channel;
use gauntlet_workflow::Machine;

/// The settings that the service's own binary shares with `gauntlet up`.
#[derive(Clone, clap::Args)]
#[group(id = "campaigns")]
pub struct Args {
    /// Let a campaign clone a URL and run a fetch command, which can call any address [default: only a keyless `up`]
    #[arg(long, env = "GAUNTLET_CAMPAIGN_NETWORK")]
    pub campaign_network: bool,
    /// How long an entry's image is kept once the entry has settled. A leader's is kept for as long as it leads
    #[arg(long, env = "GAUNTLET_IMAGE_GRACE", default_value = "604800", value_name = "SECONDS")]
    pub image_grace: u32,
}

pub struct Config {
    pub args: Args,
    pub database: gauntlet_db::Location,
    /// Where patches are kept.
    pub artifacts: gauntlet_artifacts::Store,
    /// The folder under which repositories are cached.
    pub data: PathBuf,
    /// The unsettled entries that one submitter may have in a campaign.
    pub quota: u32,
    /// How often the platform may fail one stage before that stage is given up.
    pub max_faults: u32,
    pub machine: Machine,
}

pub struct Upstreams {
    pub builder: Channel,
    /// The stress tester that holds the races.
    pub racer: Channel,
    pub ranking: Channel,
    pub bus: gauntlet_bus::Bus,
}
