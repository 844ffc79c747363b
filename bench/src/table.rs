//! A report as text: one run in full, or a sweep with a row for each.

use std::fmt::{Display, Formatter, Result};

use crate::figures::{Report, Run, Spread};
use crate::one_line;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> Result {
        writeln!(out, "{} at {}: {}\n", one_line(&self.model), self.url, self.workload())?;
        match &self.runs[..] {
            [run] => write_run(run, out)?,
            _ => self.write_sweep(out)?,
        }
        for (message, count) in self.runs.iter().flat_map(|run| &run.errors) {
            writeln!(out, "{count} failed: {message}")?;
        }
        if !self.stream {
            writeln!(out, "--stream adds the time to first token and the token interval.")?;
        }
        Ok(())
    }
}

fn write_run(run: &Run, out: &mut Formatter) -> Result {
    let Run { requests, failed, output_tokens, .. } = run;
    writeln!(
        out,
        "Requests    {} succeeded and {failed} failed in {} s",
        requests - failed,
        number(run.duration_s)
    )?;
    let prompt = run.prompt_tokens.map(|tokens| format!("{tokens} in, ")).unwrap_or_default();
    let cached = run.cached_tokens.map(|tokens| format!("{tokens} of them cached, ")).unwrap_or_default();
    writeln!(out, "Tokens      {prompt}{cached}{output_tokens} out")?;
    let rates = [run.output_tokens_per_s, run.requests_per_s].map(number);
    writeln!(out, "Throughput  {} output tokens/s, {} requests/s\n", rates[0], rates[1])?;

    let spreads = [
        ("Time to first token", run.time_to_first_token_ms),
        ("Token interval", run.token_interval_ms),
        ("Time per output token", run.time_per_output_token_ms),
        ("Request latency", run.latency_ms),
    ];
    let row = |(name, spread): (&str, Option<Spread>)| {
        let Spread { mean, p50, p90, p99, max } = spread?;
        Some([name.into()].into_iter().chain([mean, p50, p90, p99, max].map(number)).collect())
    };
    let rows: Vec<_> = spreads.into_iter().filter_map(row).collect();
    if rows.is_empty() {
        Ok(())
    } else {
        write_table(&["ms", "mean", "p50", "p90", "p99", "max"], &rows, out)
    }
}

impl Report {
    fn write_sweep(&self, out: &mut Formatter) -> Result {
        let mut header =
            vec![if self.is_by_rate() { "rate" } else { "clients" }, "failed", "req/s", "tokens/s"];
        if self.stream {
            header.extend(["first p50", "first p99", "interval p50", "interval p99"]);
        }
        header.extend(["latency p50", "latency p99"]);
        let row = |run: &Run| {
            let mut row = vec![self.load_of(run), run.failed.to_string()];
            row.extend([run.requests_per_s, run.output_tokens_per_s].map(number));
            let streamed =
                [run.time_to_first_token_ms, run.token_interval_ms].into_iter().filter(|_| self.stream);
            for spread in streamed.chain([run.latency_ms]) {
                row.extend(
                    spread.map_or(["-"; 2].map(String::from), |spread| [spread.p50, spread.p99].map(number)),
                );
            }
            row
        };
        write_table(&header, &self.runs.iter().map(row).collect::<Vec<_>>(), out)?;
        writeln!(out, "\nTimes are in ms, and tokens are output tokens.")
    }
}

/// The first column is set to the left, and the others to the right.
fn write_table(header: &[&str], rows: &[Vec<String>], out: &mut Formatter) -> Result {
    let header: Vec<_> = header.iter().map(|&name| name.to_owned()).collect();
    let lines = || std::iter::once(&header).chain(rows);
    for line in lines() {
        for (column, cell) in line.iter().enumerate() {
            let width = lines().map(|line| line[column].len()).max().unwrap_or(0);
            if column == 0 { write!(out, "{cell:width$}") } else { write!(out, "  {cell:>width$}") }?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// With about three digits that count.
pub fn number(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}
