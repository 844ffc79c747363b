//! Turns a step into runs of a program, and their logits into tokens.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use pypto_kernels::cpu::Isa;
use pypto_kernels::{Logits, Want};
use pypto_proto::kernel_timing::Kernel;
use pypto_proto::{Description, Step, StepResult, Work, WorkResult};

use super::batch::windows;
use super::programs::Programs;
use crate::executor::{Executor, Sequences, choose};
use crate::sampler::Sampler;
use crate::stopwatch::Stopwatch;

/// The top-k program pads its candidates with nearly the least `f32`, and may return that for a row of NaNs.
const PADDING: f32 = -1e38;

pub struct OnPrograms {
    programs: Programs,
    limits: Description,
    sequences: Sequences,
    sampler: Sampler,
    isa: Isa,
    /// One row of logits.
    row: Vec<f32>,
}

/// Where a row's next token is found, from the cheapest on.
#[derive(Clone, Copy)]
enum Source {
    /// The decode program has chosen it already.
    Greedy(u32),
    /// Among this many from the top-k program.
    Best(usize),
    WholeRow,
}

impl OnPrograms {
    pub fn new(programs: Programs, sampler: Sampler, isa: Isa, limits: Description) -> Self {
        let row = vec![0.0; limits.vocab_size as usize];
        Self { programs, limits, sequences: Sequences::default(), sampler, isa, row }
    }

    fn run(&mut self, group: &[&Work], watch: &mut Stopwatch) -> Result<Vec<WorkResult>> {
        let (mut runs, mut results) = (Vec::new(), Vec::new());
        for work in group {
            let (positions, _) = self.sequences[work.sequence].begin(work.tokens as usize, 0);
            let computed_tokens = positions.end as u32;
            results.push(WorkResult { sequence: work.sequence, computed_tokens, ..WorkResult::default() });
            runs.push((work.sequence, positions));
        }
        let spans: Vec<_> = runs.iter().map(|(id, positions)| self.sequences[*id].span(positions)).collect();
        let greedy = self.programs.forward(&spans)?;
        watch.lap(Kernel::Forward);
        self.sample(greedy, &mut results)?;
        watch.lap(Kernel::Sample);
        Ok(results)
    }

    /// `None` in the middle of a prompt.
    fn source(&self, id: u64, greedy: Option<u32>) -> Option<Source> {
        let sequence = &self.sequences[id];
        let position = sequence.computed();
        sequence.needs(position).then(|| match (sequence.want(position), greedy) {
            (Want::Best(1), Some(token)) => Source::Greedy(token),
            (Want::Best(count), _) if count <= self.programs.dimensions.top_k.min(self.row.len()) => {
                Source::Best(count)
            }
            _ => Source::WholeRow,
        })
    }

    fn sample(&mut self, greedy: Option<Vec<u32>>, results: &mut [WorkResult]) -> Result<()> {
        let source =
            |row: usize| self.source(results[row].sequence, greedy.as_ref().map(|tokens| tokens[row]));
        let sources: Vec<_> = (0..results.len()).map(source).collect();
        let counts = sources
            .iter()
            .filter_map(|source| if let Some(Source::Best(count)) = source { Some(count) } else { None });
        let top = counts
            .max()
            .map(|&count| self.programs.best(results.len(), count))
            .transpose()?
            .unwrap_or_default();

        for (row, (source, result)) in sources.into_iter().zip(results).enumerate() {
            let (best, all) = match source {
                None => {
                    self.programs.read_logits(row, 0, &mut self.row[..1])?;
                    check_sound(self.row[0])?;
                    continue;
                }
                Some(Source::Best(count)) => (&top[row][..count], None),
                Some(Source::Greedy(token)) => {
                    self.programs.read_logits(row, token, &mut self.row[..1])?;
                    (&[(token, self.row[0])][..], None)
                }
                Some(Source::WholeRow) => {
                    self.programs.read_logits(row, 0, &mut self.row)?;
                    let (token, peak) = self.isa.argmax(&self.row);
                    (&[(token as u32, peak)][..], Some(&self.row[..]))
                }
            };
            check_sound(best[0].1)?;
            let sequence = &mut self.sequences[result.sequence];
            let position = sequence.computed();
            choose(&mut self.sampler, sequence, position, Logits { best, all }, result);
            sequence.end_step();
            result.computed_tokens = sequence.computed() as u32;
        }
        Ok(())
    }
}

/// Attention reads whole pages, so a NaN would spread to whoever gets the sequence's pages next.
fn check_sound(logit: f32) -> Result<()> {
    let is_sound = logit.is_finite() && logit > PADDING;
    ensure!(is_sound, "the programs computed NaN or infinity; the weights may be damaged");
    Ok(())
}

impl Executor for OnPrograms {
    fn step(&mut self, step: Step) -> Result<StepResult> {
        let mut watch = Stopwatch::start(step.timed());
        let work = self.sequences.apply(step, &self.limits, &mut self.sampler)?;
        // Prefill computes as many windows for every row as the longest has, so only equals run together.
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (index, work) in work.iter().enumerate() {
            groups.entry(windows(work.tokens as usize)).or_default().push(index);
        }
        let mut results = vec![WorkResult::default(); work.len()];
        for indices in groups.into_values() {
            let group: Vec<&Work> = indices.iter().map(|&index| &work[index]).collect();
            for (index, result) in indices.into_iter().zip(self.run(&group, &mut watch)?) {
                results[index] = result;
            }
        }
        Ok(StepResult { results, timing: watch.read(), has_moved: false })
    }
}
