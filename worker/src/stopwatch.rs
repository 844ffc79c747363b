//! Times a step for the router's trace, if the step asks for that. Otherwise it reads no clock.

use anyhow::Result;
use pypto_common::clock::now_us;
use pypto_kernels::Device;
use pypto_proto::kernel_timing::Kernel;
use pypto_proto::{KernelTiming, Step, StepResult, Timed, Timing};

use crate::executor::Executor;

/// Runs `step`, and adds its own times to those of its kernels.
pub fn run_step(executor: &mut dyn Executor, step: Step) -> Result<StepResult> {
    if step.timed() == Timed::Nothing {
        return executor.step(step);
    }
    let began_us = now_us();
    let mut result = executor.step(step)?;
    let timing = result.timing.get_or_insert_default();
    (timing.pid, timing.began_us, timing.ended_us) = (std::process::id(), began_us, now_us());
    Ok(result)
}

/// For a step's kernels, each of which begins where the last one ended.
pub struct Stopwatch {
    /// Absent when they are not timed.
    lap_began_us: Option<i64>,
    laps: Vec<KernelTiming>,
}

impl Stopwatch {
    pub fn start(timed: Timed) -> Self {
        Self { lap_began_us: (timed == Timed::Kernels).then(now_us), laps: Vec::new() }
    }

    pub fn lap(&mut self, kernel: Kernel) {
        if let Some(began_us) = self.lap_began_us {
            let ended_us = *self.lap_began_us.insert(now_us());
            self.laps.push(KernelTiming { kernel: kernel.into(), began_us, ended_us, device_us: None });
        }
    }

    pub fn read(self) -> Option<Timing> {
        self.lap_began_us.map(|_| Timing { kernels: self.laps, ..Timing::default() })
    }

    /// The same three, with the device's own times too.
    pub fn start_on(device: &mut impl Device, timed: Timed) -> Result<Self> {
        let watch = Self::start(timed);
        watch.mark(device).map(|()| watch)
    }

    pub fn lap_on(&mut self, device: &mut impl Device, kernel: Kernel) -> Result<()> {
        self.lap(kernel);
        self.mark(device)
    }

    /// The device must have finished.
    pub fn read_on(mut self, device: &mut impl Device) -> Result<Option<Timing>> {
        let mut intervals = device.take_intervals()?.into_iter().map(|interval| interval.as_micros() as i64);
        for lap in &mut self.laps {
            lap.device_us = intervals.next().or(Some(lap.ended_us - lap.began_us));
        }
        Ok(self.read())
    }

    fn mark(&self, device: &mut impl Device) -> Result<()> {
        Ok(self.lap_began_us.map_or(Ok(()), |_| device.mark_time())?)
    }
}
