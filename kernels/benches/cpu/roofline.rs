//! Times a kernel against the machine's two ceilings: reading memory, and multiplying.
//! A shared host's speed drifts, so the ceilings are measured again beside every sample.

use std::hint::black_box;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use pypto_kernels::WeightFormat;
use pypto_kernels::cpu::Isa;

const SAMPLES: usize = 9;
/// The buffer that bandwidth is measured on is larger than a last-level cache.
const BUFFER_BYTES: usize = 512 << 20;

/// The least memory traffic and arithmetic that one call of a kernel needs.
#[derive(Clone, Copy)]
pub struct Cost {
    pub bytes: usize,
    /// A multiply-add counts as two.
    pub operations: usize,
    pub format: WeightFormat,
}

pub struct Roofline {
    isa: Isa,
    threads: usize,
    buffer: MmapMut,
}

impl Roofline {
    pub fn new(isa: Isa, threads: usize) -> Self {
        let mut buffer = MmapMut::map_anon(BUFFER_BYTES).unwrap();
        let _ = buffer.advise(Advice::HugePage);
        buffer.fill(1);
        println!("{:<44} {:>9} {:>13} {:>13} {:>9}", "", "us", "GB/s of peak", "Gop/s of peak", "roofline");
        Self { isa, threads, buffer }
    }

    /// A sample calls `kernel` once for each of `layers`. Every figure is the median of its samples.
    pub fn report(&self, name: &str, cost: Cost, layers: usize, mut kernel: impl FnMut(usize)) {
        let bytes = cost.bytes as f64 / 1e9;
        let operations = cost.operations as f64 / 1e9;
        let samples = [(); SAMPLES].map(|()| {
            let bandwidth = self.bandwidth();
            let peak = self.peak(cost.format);
            let start = Instant::now();
            (0..layers).for_each(&mut kernel);
            let seconds = start.elapsed().as_secs_f64() / layers as f64;
            [seconds, bandwidth, peak, (bytes / bandwidth).max(operations / peak) / seconds]
        });
        let [seconds, bandwidth, peak, share] = std::array::from_fn(|figure| {
            *samples.map(|sample| sample[figure]).select_nth_unstable_by(SAMPLES / 2, f64::total_cmp).1
        });
        println!(
            "{name:<44} {:>9.0} {:>5.1} of {bandwidth:>4.1} {:>5.0} of {peak:>4.0} {:>8.0}%",
            seconds * 1e6,
            bytes / seconds,
            operations / seconds,
            share * 100.0
        );
    }

    /// Some processors read one stream fastest and others several, so this returns the better rate.
    fn bandwidth(&self) -> f64 {
        let values: &[f32] = bytemuck::cast_slice(&self.buffer);
        let shares: Vec<_> = values.chunks_exact(values.len() / self.threads).collect();
        let one_stream = self.rate(|thread| {
            black_box(self.isa.argmax(shares[thread]));
            size_of_val(shares[thread])
        });
        one_stream.max(self.rate(|thread| read_side_by_side(shares[thread])))
    }

    fn peak(&self, format: WeightFormat) -> f64 {
        self.rate(|_| self.isa.multiply_at_peak(format))
    }

    /// Returns the rate, in billions a second, of whatever `work` counts, summed over the threads.
    fn rate(&self, work: impl Fn(usize) -> usize + Sync) -> f64 {
        let timed = |thread| {
            let start = Instant::now();
            work(thread) as f64 / start.elapsed().as_secs_f64() / 1e9
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..self.threads).map(|thread| scope.spawn(move || timed(thread))).collect();
            timed(0) + others.into_iter().map(|other| other.join().unwrap()).sum::<f64>()
        })
    }
}

/// Touches each cache line of `values`, in several streams at once. Returns the bytes that this has brought in.
fn read_side_by_side(values: &[f32]) -> usize {
    const STREAMS: usize = 8;
    let lines = values.as_chunks::<16>().0;
    // An odd number of lines apart, the streams do not compete for one cache set.
    let stream_lines = (lines.len() / STREAMS - 1) | 1;
    let mut sum = 0;
    for line in 0..stream_lines {
        for stream in 0..STREAMS {
            sum ^= lines[stream * stream_lines + line][0].to_bits();
        }
    }
    black_box(sum);
    size_of_val(&lines[..STREAMS * stream_lines])
}
