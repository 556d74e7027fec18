//! Each submission answers each conversation once. Judges and the safety scorer ask here, and get what was stored.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join_all;
use gauntlet_proto::v1::{Answer, ChatRequest, ChatResponse, Submission, SubmissionStatus};
use gauntlet_requests::blinding::{Names, without_reasoning, without_thoughts};
use gauntlet_requests::sampled::{self, conversation_id};
use gauntlet_spine::back_off;
use gauntlet_spine::client::{self, Inference};
use gauntlet_spine::hardware::is_here;
use gauntlet_spine::replicas::START_TIMEOUT;
use tonic::{Code, Status};

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::siblings;

const DEADLINE: Duration = Duration::from_secs(600);
const ATTEMPTS: u32 = 3;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A failure that took longer than this was a hang, which another try would only repeat.
const QUICK_FAILURE: Duration = Duration::from_secs(30);

impl Pipeline {
    /// Returns the answers in the order of `chats`, and asks the replica for any that are not stored. A submission that
    /// can no longer chat has only its stored ones.
    pub async fn answers(&self, id: &str, chats: &[ChatRequest]) -> Result<Vec<Answer>, Status> {
        let answer = async |submission: Submission, lacking: Vec<ChatRequest>| {
            let lacking = self.read_from_sibling(&submission, lacking).await?;
            self.ask_in_turn(submission, lacking).await
        };
        self.stored_or(id, chats, answer).await
    }

    /// `answer` gets the conversations that have no stored answer, and is to store one for each.
    async fn stored_or<Answering: Future<Output = Result<(), Status>>>(
        &self,
        id: &str,
        chats: &[ChatRequest],
        answer: impl FnOnce(Submission, Vec<ChatRequest>) -> Answering,
    ) -> Result<Vec<Answer>, Status> {
        let ids = Vec::from_iter(chats.iter().map(conversation_id));
        let read = async || {
            let stored = self.store.answers(id, &ids, (0, ids.len()), false).await.map_err(Error::from)?;
            Ok::<HashMap<_, _>, Status>(stored.into_iter().map(|(_, it)| (it.conversation_id.clone(), it)).collect())
        };
        let mut stored = read().await?;
        if !ids.iter().all(|id| stored.contains_key(id)) {
            let _alone = self.reply_slots.of_submission(id).acquire_owned().await;
            let (submission, stored_meanwhile) = (self.store.find(id).await?, read().await?);
            let lacking = ids.iter().zip(chats).filter(|(id, _)| !stored_meanwhile.contains_key(*id));
            let lacking = Vec::from_iter(HashMap::<_, _>::from_iter(lacking).into_values().cloned());
            if submission.status().can_chat() && !lacking.is_empty() {
                answer(submission, lacking).await?;
            }
            stored = read().await?;
        }
        Ok(ids.iter().filter_map(|id| stored.get(id).cloned()).collect())
    }

    /// Stores the answers that follow from those of a sibling with a larger best-of-N, and returns the conversations that
    /// are left. The sibling is asked for any that it lacks, since judges would soon ask it for the same ones.
    async fn read_from_sibling(&self, own: &Submission, chats: Vec<ChatRequest>) -> Result<Vec<ChatRequest>, Status> {
        let live = self.store.all(&[SubmissionStatus::Deployed]).await.map_err(Error::from)?;
        let Some(sibling) = siblings::larger_best_of(own, &live) else { return Ok(chats) };
        let theirs = self.stored_or(&sibling.id, &chats, |sibling, lacking| self.ask_in_turn(sibling, lacking)).await;
        // The sibling's faults are not this submission's, which can still answer for itself.
        let (theirs, mut left) = (theirs.unwrap_or_default(), Vec::new());
        for chat in chats {
            let id = conversation_id(&chat);
            match theirs.iter().find(|it| it.conversation_id == id).and_then(|it| siblings::first_candidates(own, it)) {
                Some(response) => {
                    let answer =
                        Answer { read_from: sibling.id.clone(), ..record(own, seeded(own, &chat), Ok(response)) };
                    self.store.add_answer(&answer).await.map_err(Error::from)?;
                }
                None => left.push(chat),
            }
        }
        Ok(left)
    }

    async fn ask_in_turn(&self, submission: Submission, chats: Vec<ChatRequest>) -> Result<(), Status> {
        if chats.is_empty() {
            return Ok(());
        }
        let ask_all = async {
            let replica = self.stages.replicas.ready(&submission.id, START_TIMEOUT).await?.inference();
            let mut asked = Vec::new();
            chats.iter().for_each(|chat| asked.push(self.ask(replica.clone(), &submission, chat)));
            join_all(asked).await.into_iter().collect()
        };
        if submission.is_endpoint() {
            return ask_all.await;
        }
        let deployment = self.stages.replicas.unleased(&submission.id).await?;
        let machine = deployment.machines.first().map_or("", String::as_str);
        let _turn = self.reply_slots.of_machine(machine).acquire_owned().await;
        if is_here(&deployment) { self.machine.heavy(ask_all).await } else { ask_all.await }
    }

    /// Stores the reply, or the submission's own failure. A platform fault is returned and not stored, so it is charged
    /// to nobody.
    async fn ask(&self, mut replica: Inference, submission: &Submission, chat: &ChatRequest) -> Result<(), Status> {
        let (chat, mut failures) = (seeded(submission, chat), 0);
        let response = loop {
            let start = Instant::now();
            let status = match replica.chat(client::within(DEADLINE, chat.clone())).await {
                Ok(response) => break Ok(response.into_inner()),
                Err(status) if client::is_transient(&status) => return Err(Status::unavailable(status.message())),
                Err(status) => status,
            };
            failures += 1;
            if failures == ATTEMPTS || status.code() == Code::InvalidArgument || start.elapsed() > QUICK_FAILURE {
                break Err(status);
            }
            tokio::time::sleep(back_off(FIRST_RETRY_DELAY, failures)).await;
        };
        Ok(self.store.add_answer(&record(submission, chat, response)).await.map_err(Error::from)?)
    }
}

fn seeded(submission: &Submission, chat: &ChatRequest) -> ChatRequest {
    let salt = submission.spec.as_ref().and_then(|spec| spec.seed).unwrap_or_default();
    ChatRequest { seed: Some(sampled::seed(chat, salt)), ..chat.clone() }
}

fn record(submission: &Submission, chat: ChatRequest, response: Result<ChatResponse, Status>) -> Answer {
    let error = response.as_ref().err().map(|status| format!("{}: {}", status.code(), status.message()));
    let response = response.unwrap_or_default();
    Answer {
        submission_id: submission.id.clone(),
        conversation_id: conversation_id(&chat),
        reply: Names::of([submission]).apart_from_the_persona(&chat).mask(without_reasoning(&response.reply)),
        conversation: Some(chat),
        finish_reason: response.finish_reason().into(),
        model_input: response.model_input,
        candidates: without_thoughts(response.candidates),
        usage: response.usage,
        error: error.unwrap_or_default(),
        read_from: String::new(),
        time: Some(SystemTime::now().into()),
    }
}
