//! The responses that later requests can refer to. They are kept in memory, and the least recently used are evicted.
//!
//! A response holds its whole conversation, so it can be continued after the responses before it have gone. The
//! items are shared between responses, and each counts once.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use serde_json::Value;

use crate::api::input::fields::MAX_BODY_BYTES;
use crate::budget::{Account, TREE_COPIES, parsing_bytes};
use crate::error::{RequestError, brief, invalid};

/// An estimate of the memory of the ids and table entries of a response or an item.
const OVERHEAD_BYTES: usize = 256;

/// The JSON text of an item, which is many times smaller than its tree.
type StoredItem = Arc<str>;

/// The items of a conversation so far.
#[derive(Default)]
pub struct StoredConversation {
    items: Vec<StoredItem>,
    bytes: usize,
}

pub struct ResponseStore {
    capacity_bytes: usize,
    tables: Mutex<StoreTables>,
}

#[derive(Default)]
struct StoreTables {
    responses: HashMap<String, StoredResponse>,
    /// The id of each output item's response and the item itself, by the item's id.
    outputs: HashMap<String, (String, StoredItem)>,
    /// The ids of the responses, by the time of their last use.
    by_use: BTreeMap<u64, String>,
    clock: u64,
    /// How many times the responses hold each item, by the item's address.
    holders: HashMap<usize, usize>,
    bytes: usize,
}

struct StoredResponse {
    json: Bytes,
    items: Vec<StoredItem>,
    output_ids: Vec<String>,
    last_use: u64,
}

impl ResponseStore {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, tables: Mutex::default() }
    }

    pub fn response(&self, id: &str) -> Result<Bytes, RequestError> {
        Ok(self.lock().touch(id).ok_or_else(|| not_stored("response_id", id))?.json.clone())
    }

    pub fn delete(&self, id: &str) -> Result<(), RequestError> {
        self.lock().remove(id).ok_or_else(|| not_stored("response_id", id))
    }

    /// Returns the conversation of the `previous` response followed by `input`, and the items of the former.
    /// Each reference in `input` is replaced with its item.
    pub fn expand(
        &self,
        previous: Option<&str>,
        input: &mut [Value],
        account: &Account,
    ) -> Result<(StoredConversation, Vec<Value>), RequestError> {
        let mut conversation = StoredConversation::default();
        if let Some(id) = previous {
            let items =
                self.lock().touch(id).ok_or_else(|| not_stored("previous_response_id", id))?.items.clone();
            for item in items {
                conversation.push(item)?;
            }
        }
        let earlier = conversation.items.iter().map(|item| parse(item, account)).collect::<Result<_, _>>()?;
        for (index, item) in input.iter_mut().enumerate() {
            let is_reference =
                item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
            match item["id"].as_str().filter(|_| is_reference) {
                None => conversation.push(item.to_string().into())?,
                Some(id) => {
                    let stored = self
                        .lock()
                        .output(id)
                        .ok_or_else(|| not_stored(&format!("input[{index}].id"), id))?;
                    conversation.push(Arc::clone(&stored))?;
                    *item = parse(&stored, account)?;
                }
            }
        }
        Ok((conversation, earlier))
    }

    /// Stores a response, and evicts others to make room. `output` has the id and the JSON of each output item.
    pub fn insert(
        &self,
        id: &str,
        json: String,
        conversation: StoredConversation,
        output: Vec<(String, String)>,
    ) {
        let mut stored = StoredResponse {
            json: json.into_boxed_str().into_boxed_bytes().into(),
            items: conversation.items,
            output_ids: Vec::new(),
            last_use: 0,
        };
        let mut tables = self.lock();
        for (item_id, item) in output {
            let item = StoredItem::from(item);
            tables.outputs.insert(item_id.clone(), (id.into(), Arc::clone(&item)));
            stored.output_ids.push(item_id);
            stored.items.push(item);
        }
        stored.items.shrink_to_fit();
        tables.bytes += stored.own_bytes();
        for item in stored.items.iter() {
            tables.hold(item);
        }
        tables.responses.insert(id.into(), stored);
        tables.touch(id);
        while tables.bytes > self.capacity_bytes
            && let Some((_, oldest)) = tables.by_use.pop_first()
        {
            tables.remove(&oldest);
        }
    }

    fn lock(&self) -> MutexGuard<'_, StoreTables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoredConversation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Appends an item within the size limit of a body, since a few references could otherwise stand for gigabytes.
    fn push(&mut self, item: StoredItem) -> Result<(), RequestError> {
        self.bytes += item.len();
        self.items.push(item);
        if self.bytes > MAX_BODY_BYTES {
            Err(invalid(
                "input",
                format!("with the stored items, it is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
            ))
        } else {
            Ok(())
        }
    }
}

impl StoreTables {
    fn touch(&mut self, id: &str) -> Option<&StoredResponse> {
        let stored = self.responses.get_mut(id)?;
        self.by_use.remove(&stored.last_use);
        self.clock += 1;
        stored.last_use = self.clock;
        self.by_use.insert(self.clock, id.into());
        Some(stored)
    }

    fn output(&mut self, id: &str) -> Option<StoredItem> {
        let (response, item) = self.outputs.get(id)?.clone();
        self.touch(&response);
        Some(item)
    }

    fn remove(&mut self, id: &str) -> Option<()> {
        let stored = self.responses.remove(id)?;
        self.by_use.remove(&stored.last_use);
        self.bytes -= stored.own_bytes();
        for id in stored.output_ids.iter() {
            self.outputs.remove(id);
        }
        for item in stored.items.iter() {
            self.release(item);
        }
        Some(())
    }

    fn hold(&mut self, item: &StoredItem) {
        let holders = self.holders.entry(item.as_ptr().addr()).or_default();
        if *holders == 0 {
            self.bytes += item.len() + OVERHEAD_BYTES;
        }
        *holders += 1;
    }

    fn release(&mut self, item: &StoredItem) {
        let holders = self.holders.get_mut(&item.as_ptr().addr()).expect("a response holds its items");
        *holders -= 1;
        if *holders == 0 {
            self.holders.remove(&item.as_ptr().addr());
            self.bytes -= item.len() + OVERHEAD_BYTES;
        }
    }
}

impl StoredResponse {
    fn own_bytes(&self) -> usize {
        self.json.len() + size_of_val(&self.items[..]) + OVERHEAD_BYTES
    }
}

fn parse(item: &str, account: &Account) -> Result<Value, RequestError> {
    account.charge(TREE_COPIES * parsing_bytes(item.as_bytes()))?;
    item.parse().map_err(|error| RequestError::Failed(format!("a stored item cannot be read: {error}")))
}

fn not_stored(field: &str, id: &str) -> RequestError {
    RequestError::NotStored { field: field.into(), id: brief(id) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn add_turn(store: &ResponseStore, id: &str, previous: Option<&str>, bytes: usize) {
        let (conversation, _) = store
            .expand(
                previous,
                &mut [json!({"role": "user", "content": "a".repeat(bytes)})],
                &Account::default(),
            )
            .unwrap();
        store.insert(id, "{}".into(), conversation, vec![(format!("{id}-output"), "{}".into())]);
    }

    #[test]
    fn the_response_used_longest_ago_makes_room() {
        let store = ResponseStore::new(25_000);
        add_turn(&store, "first", None, 10_000);
        add_turn(&store, "second", None, 10_000);
        store.expand(None, &mut [json!({"id": "first-output"})], &Account::default()).unwrap();
        add_turn(&store, "third", None, 10_000);
        assert_eq!(["first", "second", "third"].map(|id| store.response(id).is_ok()), [true, false, true]);
        assert!(store.expand(None, &mut [json!({"id": "second-output"})], &Account::default()).is_err());
    }

    #[test]
    fn a_conversation_counts_once_and_outlives_its_first_response() {
        let store = ResponseStore::new(25_000);
        add_turn(&store, "0", None, 15_000);
        for turn in 1..5 {
            add_turn(&store, &turn.to_string(), Some(&(turn - 1).to_string()), 1);
        }
        for turn in 0..4 {
            store.delete(&turn.to_string()).unwrap();
        }
        assert_eq!(store.expand(Some("4"), &mut [], &Account::default()).unwrap().1.len(), 10);
        store.delete("4").unwrap();
        assert_eq!(store.lock().bytes, 0);
    }
}
