//! Which layers of a decoder attend within a sliding window.

use anyhow::{Result, bail, ensure};
use pypto_common::files::from_value;
use serde::Deserialize;
use serde_json::Value;

/// A family's rule for its sliding window. A config's `layer_types`, if it has them, overrides `first_layer`.
#[derive(Clone, Copy)]
pub struct SlidingWindow {
    tokens: Option<usize>,
    first_layer: usize,
}

#[derive(Deserialize)]
struct Keys {
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    max_window_layers: Option<usize>,
}

#[derive(Deserialize)]
struct LayerTypes {
    layer_types: Option<Vec<String>>,
}

impl SlidingWindow {
    pub const NONE: Self = Self { tokens: None, first_layer: 0 };

    /// Every layer has the window, unless `sliding_window` is null.
    pub fn always(json: &Value) -> Result<Self> {
        Ok(Self { tokens: from_value::<Keys>(json)?.sliding_window, first_layer: 0 })
    }

    /// Every layer has the window, if `use_sliding_window` is true.
    pub fn if_enabled(json: &Value) -> Result<Self> {
        let keys: Keys = from_value(json)?;
        Ok(Self {
            tokens: keys.sliding_window.filter(|_| keys.use_sliding_window == Some(true)),
            first_layer: 0,
        })
    }

    /// The layers from `max_window_layers` on have the window, if `use_sliding_window` is true.
    pub fn in_upper_layers(json: &Value) -> Result<Self> {
        let first_layer = from_value::<Keys>(json)?.max_window_layers.unwrap_or(0);
        Ok(Self { first_layer, ..Self::if_enabled(json)? })
    }

    pub(super) fn of_each_layer(self, json: &Value, layers: usize) -> Result<Vec<Option<usize>>> {
        let windows: Vec<_> = match from_value::<LayerTypes>(json)?.layer_types {
            Some(types) => types.iter().map(|kind| self.of_type(kind)).collect::<Result<_>>()?,
            None => (0..layers).map(|layer| self.tokens.filter(|_| layer >= self.first_layer)).collect(),
        };
        if windows.iter().all(Option::is_none) {
            return Ok(vec![None; layers]);
        }
        ensure!(self.tokens != Some(0), "sliding_window is 0; expected at least 1, or null");
        ensure!(windows.len() == layers, "layer_types has {} entries for {layers} layers", windows.len());
        Ok(windows)
    }

    fn of_type(self, kind: &str) -> Result<Option<usize>> {
        match kind {
            "full_attention" => Ok(None),
            "sliding_attention" if self.tokens.is_some() => Ok(self.tokens),
            "sliding_attention" => {
                bail!("layer_types has \"sliding_attention\", but no sliding_window is in use")
            }
            _ => bail!(
                "layer_types has {kind:?}; only \"full_attention\" and \"sliding_attention\" are supported"
            ),
        }
    }
}
