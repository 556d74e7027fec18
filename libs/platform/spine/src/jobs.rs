//! The flags of a service that can hand its work to Kubernetes Jobs, each of which runs the same program.

use tonic::Status;

use crate::client::Channel;

#[derive(clap::Args)]
pub struct JobArgs {
    /// Have the deployer at this address run each build or race as a Kubernetes Job
    #[arg(long, env = "GAUNTLET_JOB_DEPLOYER", value_name = "ADDR")]
    job_deployer: Option<String>,
    /// Work in this process, whatever --job-deployer says. The deployer passes this to a Job's pod
    #[arg(long)]
    in_job: bool,
}

impl JobArgs {
    /// The deployer that makes the Jobs, or `None` if this process does the work.
    pub fn deployer(&self) -> Result<Option<Channel>, Status> {
        self.job_deployer.as_deref().filter(|_| !self.in_job).map(Channel::new).transpose()
    }
}
