use gauntlet_proto::v1::{JudgeCheck, Training, TrainingStatus};

use super::units::{percent, time};
use super::{judge, or_dash, submission, table};

pub fn details(training: &Training) -> String {
    let Training { id, base, conclusion, reward_model, .. } = training;
    let mut sections =
        vec![format!("{id} is {}. Its backbone is {base}.", training.status()), submission::stages(&training.timeline)];
    let checks = training.trained_check.as_ref().zip(training.current_check.as_ref());
    sections.extend(checks.map(|(trained, current)| judge::comparison(&[trained, current])));
    sections.push(match training.status() {
        TrainingStatus::Pending => format!("`gauntlet trainings watch {id}` follows it."),
        TrainingStatus::Offered => format!(
            "{conclusion}\nGive {reward_model} to --reward-model or to --judge, but not to both: a judge favours what it has picked."
        ),
        _ => conclusion.clone(),
    });
    sections.join("\n\n")
}

pub fn list(trainings: &[Training]) -> String {
    if trainings.is_empty() {
        return "There are no trainings. Start one with `gauntlet trainings start`.".into();
    }
    let agreement = |check: &Option<JudgeCheck>| or_dash(check.as_ref(), |check| percent(check.agreement));
    let row = |it: &Training| {
        [
            it.id.clone(),
            it.status().to_string(),
            time(it.create_time),
            agreement(&it.trained_check),
            agreement(&it.current_check),
            it.reward_model.clone(),
        ]
    };
    table(["Training", "Status", "Created", ">Agreement", ">The current one's", "Model"], trainings.iter().map(row))
}
