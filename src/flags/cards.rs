//! Which Ascend card each rank gets.

use std::env;

use anyhow::Result;
use pypto_common::refuse;

const VISIBLE_VARIABLE: &str = "ASCEND_RT_VISIBLE_DEVICES";

/// The cards that the user or the task queue has named.
pub struct NamedCards {
    /// The flag or variable that has named the cards.
    pub source: &'static str,
    /// The cards' numbers, as CANN counts them.
    pub cards: Vec<u32>,
}

impl NamedCards {
    pub fn find(flag: &[u32]) -> Result<Option<Self>> {
        let granted = read_ids("TASK_DEVICE")?;
        let visible = read_ids(VISIBLE_VARIABLE)?;
        let (source, ids) = match (flag, &granted) {
            ([], None) => return Ok(None),
            ([], Some(granted)) => ("TASK_DEVICE", &granted[..]),
            _ => ("--devices", flag),
        };
        if let Some(index) = (0..ids.len()).find(|&index| ids[..index].contains(&ids[index])) {
            refuse!("{source} names card {} twice, but each rank needs its own", ids[index]);
        }
        if let Some(id) = granted.as_ref().and_then(|granted| ids.iter().find(|id| !granted.contains(id))) {
            tracing::warn!("--devices names card {id}, which is not among those granted in TASK_DEVICE");
        }
        let cards = visible.and_then(|visible| positions(ids, &visible)).unwrap_or(ids.to_vec());
        Ok(Some(Self { source, cards }))
    }
}

/// Returns a card for each of `ranks`.
pub fn assign(named: Option<NamedCards>, ranks: usize) -> Result<Vec<u32>> {
    let Some(NamedCards { source, cards }) = named else { return Ok((0..ranks as u32).collect()) };
    let count = cards.len();
    if count < ranks || count > ranks && source == "--devices" {
        refuse!("each rank needs one card, but --tp and --dp make {ranks} and {source} names {count}");
    }
    if count > ranks {
        tracing::warn!("{source} grants {count} cards, but --tp and --dp use only {ranks}");
    }
    Ok(cards[..ranks].to_vec())
}

/// Returns the place of each id among the `visible` cards, which CANN numbers from 0.
/// Ids that are not all among them are taken to be such numbers.
fn positions(ids: &[u32], visible: &[u32]) -> Option<Vec<u32>> {
    ids.iter().map(|id| Some(visible.iter().position(|card| card == id)? as u32)).collect()
}

/// Reads the card ids in `variable`, unless it is blank.
fn read_ids(variable: &str) -> Result<Option<Vec<u32>>> {
    let text = env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned();
    if text.trim().is_empty() {
        return Ok(None);
    }
    // CANN would silently drop the cards after a space or a step back.
    let is_strict = variable == VISIBLE_VARIABLE;
    let ids = text.split(',').map(|id| if is_strict { id } else { id.trim() }.parse().ok());
    match ids.collect::<Option<Vec<u32>>>() {
        Some(ids) if !is_strict || ids.is_sorted_by(|a, b| a < b) => Ok(Some(ids)),
        _ if is_strict => {
            refuse!("{variable} is {text:?}; expected rising card ids with no spaces, such as 0,1")
        }
        _ => refuse!("{variable} is {text:?}; expected card ids, such as 0,1"),
    }
}
