//! A training's stages.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Channel;
use gauntlet_spine::now_millis;
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::{Judged, Winner, lead_by_voter, style};
use gauntlet_workflow::lease::Lease;
use gauntlet_workflow::reconciler::{Stepped, Worker};
use gauntlet_workflow::{Detail, StageError, Staged, detail, timeline};
use tonic::Status;

use super::votes::{self, Choice};
use super::{Records, Trainings};
use crate::judge::{Judge, JudgeSpec};
use crate::store::Log;
use crate::{Shared, opinions};

/// The latest one in this many votes is held out.
const VOTES_FOR_EACH_LATER_ONE: usize = 5;
const LEAST_LATER_VOTES: usize = 30;
const LEAST_LATER_VOTERS: usize = 10;
const PAIRS_AT_ONCE: usize = 4;

pub struct Stages {
    pub records: Arc<Records>,
    pub shared: Arc<Shared>,
    pub judge: Arc<Judge>,
    pub quantizer: Channel,
}

impl Worker<Trainings> for Stages {
    fn store(&self) -> &Records {
        &self.records
    }

    async fn step(&self, lease: &Lease, _: &Training, reporter: &Reporter) -> Stepped<Training> {
        let Some(mut training) = self.records.renew(lease, now_millis(), timeline::begin).await? else {
            return Ok(None);
        };
        let stage = training.stage().cloned().unwrap_or_default();
        let work = async {
            match stage.name() {
                StageName::Collect => self.collect(&mut training).await,
                StageName::Train => self.train(&mut training, reporter).await,
                _ => self.compare(&mut training, reporter).await,
            }
        };
        let result = timeline::attempt(&stage, work).await;
        let Some(stage) = timeline::current(&mut training) else { return Ok(None) };
        match result {
            Ok(detail) => {
                stage.detail = detail;
                timeline::end(stage, StageState::Succeeded);
            }
            Err(error) => {
                if let Some(delay) = timeline::retry_or_end(stage, &error, timeline::DEFAULT_MAX_FAULTS) {
                    return Ok(Some((training, delay)));
                }
                training.conclusion = format!("It failed at {}: {error}", stage.name());
                training.set_status(TrainingStatus::Failed);
                timeline::cancel_the_rest(&mut training);
            }
        }
        Ok(Some((training, Duration::ZERO)))
    }
}

impl Stages {
    async fn collect(&self, training: &mut Training) -> Result<Detail, StageError> {
        let store = &self.shared.store;
        training.last_vote = store.ends().await.map_err(StageError::platform)?.logs[Log::HumanVotes as usize];
        let choices = votes::read(store, training.last_vote).await.map_err(StageError::platform)?;
        let first_later = choices.get(choices.len() - choices.len() / VOTES_FOR_EACH_LATER_ONE);
        training.first_later_vote = first_later.map_or(i64::MAX, |choice| choice.sequence);
        let (earlier, later) = checked(votes::split(choices, training.first_later_vote))?;
        Ok(detail([("earlier_votes", earlier.len().to_string()), ("later_votes", later.len().to_string())]))
    }

    /// Each stage reads the votes again, so that none uses what has been voided or erased meanwhile.
    async fn votes(&self, training: &Training) -> Result<(Vec<Choice>, Vec<Choice>), StageError> {
        let choices = votes::read(&self.shared.store, training.last_vote).await.map_err(StageError::platform)?;
        checked(votes::split(choices, training.first_later_vote))
    }

    async fn train(&self, training: &mut Training, reporter: &Reporter) -> Result<Detail, StageError> {
        let message = |choice: Choice| TrainRewardRequest { base: training.base.clone(), pair: Some(choice.pair) };
        let messages = Vec::from_iter(self.votes(training).await?.0.into_iter().map(message));
        training.reward_model =
            reporter.follow(self.quantizer.trainer().train_reward(stream::iter(messages)).await?).await?.name;
        Ok(Detail::new())
    }

    async fn compare(&self, training: &mut Training, reporter: &Reporter) -> Result<Detail, StageError> {
        let (_, later) = self.votes(training).await?;
        let trained = self.reward_model(&training.reward_model).await?;
        let current = match training.current.as_str() {
            "" => self.judge.clone(),
            model => self.reward_model(model).await?,
        };
        let voters = votes::by_voter(&later);
        let decisions = [
            decide(&trained, &voters, "scoring with the new model", reporter).await?,
            decide(&current, &voters, "scoring with the current model", reporter).await?,
        ];
        let (new, old) = (
            opinions::figures("the new model", decisions[0].iter()),
            opinions::figures(&current.name, decisions[1].iter()),
        );
        let [lower, gain, upper] = lead_by_voter(decisions.each_ref().map(Vec::as_slice)).unwrap_or_default();
        let figures = format!(
            "On {} later votes it agrees with people {:.1}% of the time, and {} {:.1}%: a gain of {:.1} points (95% interval {:.1} to {:.1}).",
            later.len(),
            100.0 * new.agreement,
            old.judge,
            100.0 * old.agreement,
            100.0 * gain,
            100.0 * lower,
            100.0 * upper
        );
        let (status, verdict) = match lower > 0.0 {
            true => (TrainingStatus::Offered, format!("It is offered as {}.", training.reward_model)),
            false => (TrainingStatus::Rejected, "It is not offered, since it is not shown to be better.".into()),
        };
        training.set_status(status);
        training.conclusion = format!("{verdict} {figures}");
        (training.trained_check, training.current_check) = (Some(new), Some(old));
        (training.gain_lower, training.gain_upper) = (Some(lower), Some(upper));
        Ok(Detail::new())
    }

    async fn reward_model(&self, model: &str) -> Result<Arc<Judge>, StageError> {
        let (spec, Shared { store, replicas, .. }) = (JudgeSpec { model: model.into(), chat: None }, &*self.shared);
        Judge::new(spec, store, self.quantizer.quantizer(), replicas.clone())
            .await
            .map(Arc::new)
            .map_err(StageError::platform)
    }
}

fn checked((earlier, later): (Vec<Choice>, Vec<Choice>)) -> Result<(Vec<Choice>, Vec<Choice>), StageError> {
    let (votes, voters) = (later.len(), votes::by_voter(&later).len());
    if votes >= LEAST_LATER_VOTES && voters >= LEAST_LATER_VOTERS {
        return Ok((earlier, later));
    }
    Err(StageError::Submission(format!(
        "there are too few votes. The latest fifth must hold {LEAST_LATER_VOTES} by {LEAST_LATER_VOTERS} voters, each for \
         one of two replies that had not met before, and it holds {votes} by {voters}"
    )))
}

/// Has a model decide each voter's battles. One that it cannot decide counts as a tie.
async fn decide(
    model: &Judge,
    voters: &[Vec<&Choice>],
    activity: &str,
    reporter: &Reporter,
) -> Result<Vec<Vec<Judged>>, Status> {
    let (mut asked, mut judged) = (Vec::new(), Vec::new());
    for Choice { pair, .. } in voters.iter().flatten() {
        asked.push(async move {
            let (chat, replies) =
                (pair.conversation.clone().unwrap_or_default(), [&*pair.left_reply, &pair.right_reply]);
            let (judge, [left, right]) =
                (model.decide(&chat, replies).await?.winner.unwrap_or(Winner::Tie), replies.map(style::length));
            Ok::<_, Status>(Judged {
                person: pair.left_votes.cmp(&pair.right_votes).into(),
                judge,
                longer: left.cmp(&right).into(),
            })
        });
    }
    let (total, mut answers) = (asked.len(), stream::iter(asked).buffered(PAIRS_AT_ONCE));
    while let Some(answer) = answers.try_next().await? {
        judged.push(answer);
        reporter.report(Progress::items(activity, judged.len(), total));
    }
    let mut judged = judged.into_iter();
    Ok(voters.iter().map(|choices| judged.by_ref().take(choices.len()).collect()).collect())
}
