//! A report as text: one run in full, or a sweep with a row for each run.

use std::fmt::{Display, Formatter, Result};

use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, Table};

use super::metrics::{Distribution, RunMetrics};
use super::report::Report;
use crate::sanitize::one_line;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> Result {
        writeln!(out, "{} at {}: {}\n", one_line(&self.model), self.url, self.workload())?;
        match &self.runs[..] {
            [run] => write_run(run, out)?,
            _ => write_sweep(self, out)?,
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

fn write_run(run: &RunMetrics, out: &mut Formatter) -> Result {
    let succeeded = run.requests - run.failed;
    writeln!(
        out,
        "Requests    {succeeded} succeeded and {} failed in {} s",
        run.failed,
        number(run.duration_s)
    )?;
    let prompt = run.prompt_tokens.map(|tokens| format!("{tokens} in, ")).unwrap_or_default();
    let cached = run.cached_tokens.map(|tokens| format!("{tokens} of them cached, ")).unwrap_or_default();
    writeln!(out, "Tokens      {prompt}{cached}{} out", run.output_tokens)?;
    let token_rate = number(run.output_tokens_per_s);
    let request_rate = number(run.requests_per_s);
    writeln!(out, "Throughput  {token_rate} output tokens/s, {request_rate} requests/s\n")?;

    let mut rows = Vec::new();
    for (name, times) in [
        ("Time to first token", run.ttft_ms),
        ("Token interval", run.itl_ms),
        ("Time per output token", run.tpot_ms),
        ("Request latency", run.latency_ms),
    ] {
        let Some(Distribution { mean, p50, p90, p99, max }) = times else { continue };
        let mut row = vec![name.to_owned()];
        row.extend([mean, p50, p90, p99, max].map(number));
        rows.push(row);
    }
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "{}", table(vec!["ms", "mean", "p50", "p90", "p99", "max"], rows))
}

fn write_sweep(report: &Report, out: &mut Formatter) -> Result {
    let load = if report.is_rate_sweep() { "rate" } else { "clients" };
    let mut header = vec![load, "failed", "req/s", "tokens/s"];
    if report.stream {
        header.extend(["first p50", "first p99", "interval p50", "interval p99"]);
    }
    header.extend(["latency p50", "latency p99"]);

    let mut rows = Vec::new();
    for run in &report.runs {
        let mut row = vec![report.load_label(run), run.failed.to_string()];
        row.extend([run.requests_per_s, run.output_tokens_per_s].map(number));
        if report.stream {
            row.extend(p50_and_p99(run.ttft_ms));
            row.extend(p50_and_p99(run.itl_ms));
        }
        row.extend(p50_and_p99(run.latency_ms));
        rows.push(row);
    }
    writeln!(out, "{}", table(header, rows))?;
    writeln!(out, "\nTimes are in ms, and tokens are output tokens.")
}

fn p50_and_p99(times: Option<Distribution>) -> [String; 2] {
    match times {
        Some(times) => [number(times.p50), number(times.p99)],
        None => ["-".into(), "-".into()],
    }
}

/// Makes a table with no borders, whose first column is aligned to the left and the others to the right.
fn table(header: Vec<&str>, rows: Vec<Vec<String>>) -> Table {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        if column.index == 0 {
            column.set_padding((0, 0));
        } else {
            column.set_padding((2, 0)).set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

/// Formats `value` with about three significant digits.
pub fn number(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_two_spaces_apart_with_no_margin() {
        let rows = vec![vec!["TTFT".into(), "1.50".into(), "20".into()]];
        assert_eq!(table(vec!["ms", "p50", "max"], rows).to_string(), "ms     p50  max\nTTFT  1.50   20");
    }
}
