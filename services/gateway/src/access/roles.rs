//! The role that each route needs, and whether it is audited. Unlisted routes need an admin, and are audited unless
//! they are a Get or a List.

use gauntlet_proto::v1::Role;
use gauntlet_spine::openai::{CHAT_COMPLETIONS, COMPLETIONS, FEEDBACK, MODELS, SYSTEM_ONE};
use tonic::Status;

#[derive(Clone, Copy)]
pub struct Rule {
    least: Role,
    pub is_audited: bool,
}

impl Rule {
    pub fn of(path: &str) -> Self {
        let (least, is_audited) = match path.strip_prefix("/gauntlet.v1.").and_then(|rpc| rpc.split_once("Service/")) {
            Some(("Intake", "GetName" | "GetSubmission" | "WatchSubmission")) => (Role::Reader, false),
            Some(("Access", "GetPlatformInfo") | ("Stress", "CompareReports")) => (Role::Reader, false),
            Some(("Intake", method)) if method.starts_with("List") => (Role::Reader, false),
            Some(("Ranking", "GetLeaderboard" | "GetVerdict" | "GetStanding" | "GetRatingHistory" | "ListBattles")) => {
                (Role::Reader, false)
            }
            Some(("Campaign" | "Standings", method)) if method.starts_with("Get") || method.starts_with("List") => {
                (Role::Reader, false)
            }
            Some(("Campaign", "CommitEntry" | "UploadPatch")) => (Role::Developer, true),
            // Votes are stored anyway, so they need no audit entry.
            Some(("Ranking", "CreateBattle" | "CastVote") | ("Signal", "ReportSignal")) => (Role::Voter, false),
            Some(("Signal", "GetSignals") | ("Training", "GetTraining" | "ListTrainings")) => (Role::Reader, false),
            // A voter may call only names, which the dispatcher checks.
            Some(("Inference", "Chat" | "StreamChat")) => (Role::Voter, false),
            Some(("Inference", _) | ("Intake", "PreviewSubmission") | ("Ranking", "Compare")) => {
                (Role::Developer, false)
            }
            // Intake checks who owns the submission or the name. Pinning needs an admin, since it prevents retirement.
            Some((
                "Intake",
                "CreateSubmission"
                | "ResubmitSubmission"
                | "DeactivateSubmission"
                | "RedeploySubmission"
                | "ReadSubmissionArtifact"
                | "Promote"
                | "Rollback"
                | "UpdateChallengers"
                | "DeleteName"
                | "TeardownSubmission",
            )) => (Role::Developer, true),
            Some((_, method)) => (Role::Admin, !method.starts_with("Get") && !method.starts_with("List")),
            None if [CHAT_COMPLETIONS, FEEDBACK].contains(&path) => (Role::Voter, false),
            None if [COMPLETIONS, SYSTEM_ONE].contains(&path) => (Role::Developer, false),
            None if path.starts_with(MODELS) => (Role::Reader, false),
            None => (Role::Admin, true),
        };
        Self { least, is_audited }
    }

    pub fn check(self, path: &str, role: Role) -> Result<(), Status> {
        if role >= self.least {
            return Ok(());
        }
        let name = path.rsplit('.').next().unwrap_or(path);
        Err(Status::permission_denied(format!("{name:.100} takes the role {}, and this key's is {role}", self.least)))
    }
}
