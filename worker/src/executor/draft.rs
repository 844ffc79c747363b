//! Multi-token prediction: after a step, the model's draft layer guesses each sequence's next tokens.
//!
//! Its row at a position takes the model's state there and the token after it, and predicts the one after
//! that. The first pass goes over all of the step's rows, which fills the layer's own cache. Each further
//! pass has one row for each sequence, made from the state and the guess of the pass before.

use anyhow::Result;
use pypto_kernels::{Device, Span, Want};
use pypto_proto::Workload;

use super::on_device::{Model, OnDevice, Run};
use super::predict::read_logits;

impl<D: Device, M: Model<D>> OnDevice<D, M> {
    pub(super) fn draft(&mut self, runs: &[Run], busiest: Option<Workload>) -> Result<()> {
        let mut guessing = Vec::new();
        for pass in 1..=self.limits.max_drafts as usize {
            if pass == 1 {
                guessing = self.upload_step(runs)?;
            } else if guessing.is_empty() && busiest.is_none() {
                break;
            } else {
                self.keep_pace(busiest.map(|busiest| Workload { tokens: busiest.sequences, ..busiest }));
                let spans: Vec<_> = guessing.iter().map(|id| self.sequences[*id].last_guess()).collect();
                self.device.upload(&spans, &Vec::from_iter(0..spans.len()), &mut self.batch)?;
            }
            self.device.run(pass, &self.batch, |device| self.model.draft(device, &self.batch))?;
            for (&id, guess) in guessing.iter().zip(self.best_tokens(guessing.len())?) {
                self.sequences[id].guess(guess);
            }
        }
        Ok(())
    }

    /// Uploads the step's rows again, each with the token after it. Returns the sequences that have sampled.
    fn upload_step(&mut self, runs: &[Run]) -> Result<Vec<u64>> {
        let next_tokens: Vec<_> =
            runs.iter().map(|run| self.sequences[run.sequence].tokens_after(&run.positions)).collect();
        let (mut spans, mut wanted, mut guessing, mut first_row) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (run, tokens) in runs.iter().zip(&next_tokens) {
            let sequence = &self.sequences[run.sequence];
            if sequence.is_decoding() && sequence.computed() > run.positions.start {
                wanted.push(first_row + sequence.computed() - 1 - run.positions.start);
                guessing.push(run.sequence);
            }
            spans.push(Span { tokens, position: run.positions.start, pages: sequence.pages() });
            first_row += tokens.len();
        }
        self.device.upload(&spans, &wanted, &mut self.batch)?;
        Ok(guessing)
    }

    fn best_tokens(&mut self, rows: usize) -> Result<Vec<u32>> {
        let mut tokens = vec![0; rows];
        let (vocab, wants) = (self.limits.vocab_size as usize, vec![Want::Best(1); rows]);
        read_logits(&mut self.device, &mut self.model, M::draft_logits, vocab, &wants, |row, logits| {
            tokens[row] = logits.best[0].0;
        })?;
        if !D::EVERY_RANK_SAMPLES {
            self.device.broadcast(&mut tokens)?;
        }
        Ok(tokens)
    }
}
