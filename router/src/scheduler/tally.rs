//! The scheduler's counts, on their way to the metrics.

/// What has happened since it was last taken. The counts are in tokens, except for preemptions and drafts.
#[derive(Debug, Default)]
pub struct Tally {
    pub prefix_queries: u64,
    pub prefix_hits: u64,
    /// Of those that the device did not have.
    pub host_queries: u64,
    pub host_hits: u64,
    pub prefilled: u64,
    pub preemptions: u64,
    /// Runs of guesses.
    pub drafts: u64,
    pub drafted: u64,
    /// By place in the run.
    pub accepted: Vec<u64>,
}

impl Tally {
    pub(super) fn count_drafts(&mut self, drafted: usize, accepted: usize) {
        self.drafts += u64::from(drafted > 0);
        self.drafted += drafted as u64;
        self.accepted.resize(self.accepted.len().max(accepted), 0);
        self.accepted[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}
