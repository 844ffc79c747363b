//! Prompts of a given length in tokens, for a server whose tokenizer is unknown.
//!
//! They are random words, since every server takes text. Each is one token in the usual vocabularies. What they
//! really cost, and what a template adds, is read from the usage of two trial requests.

use anyhow::Result;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::Bench;
use crate::server::Server;

const WORDS: &str = "air art back bank bed bird blue boat body book box bread car case cat child city cold day dog \
    door east end eye face fact farm field fire fish food foot form game girl gold green group hand head heart high \
    hill home horse hour house ice idea iron key king lake land law leaf life light line list long man map mind \
    money moon name night north oil old page paper park part place plan point rain red river road rock room salt \
    school sea ship side sky small snow song sound south star state stone story sun table team time town train tree \
    voice wall warm water way week west white wind wood word work world year young";
/// So that each of those words follows a space.
const OPENING: &str = "Words:";
const SHORT_TRIAL_WORDS: usize = 2;

pub struct Prompts {
    vocabulary: Vec<&'static str>,
    shared_words: usize,
    own_words: usize,
}

impl Prompts {
    /// This also warms the server up.
    pub async fn calibrate(server: &Server, bench: &Bench, random: &mut StdRng) -> Result<Self> {
        let trial = Self { vocabulary: WORDS.split(' ').collect(), shared_words: 0, own_words: 0 };
        let more = (bench.input_tokens / 4).clamp(1, 256);
        let mut count = async |words| {
            anyhow::Ok(server.try_out(&trial.extend(OPENING, words, random)).await?.usage.prompt_tokens)
        };
        let (per_word, overhead) =
            match (count(SHORT_TRIAL_WORDS).await?, count(SHORT_TRIAL_WORDS + more).await?) {
                (Some(short), Some(long)) => {
                    let per_word = (long.saturating_sub(short) as f64 / more as f64).max(1.0);
                    (per_word, short as f64 - per_word * SHORT_TRIAL_WORDS as f64)
                }
                _ => {
                    tracing::warn!("The server reports no usage, so a word of a prompt counts as a token");
                    (1.0, 0.0)
                }
            };
        let words = |tokens: usize| ((tokens as f64 - overhead) / per_word).round() as usize;
        let all_words = words(bench.input_tokens).max(1);
        if overhead >= bench.input_tokens as f64 {
            tracing::warn!("No prompt for this server is shorter than {:.0} tokens", overhead + per_word);
        }
        let shared_words = words(bench.shared_tokens).min(all_words - 1);
        Ok(Self { shared_words, own_words: all_words - shared_words, ..trial })
    }

    /// Each run has a prefix of its own, so all start with a cold cache.
    pub fn for_a_run(&self, random: &mut StdRng) -> impl Fn(&mut StdRng) -> String + use<'_> {
        let prefix = self.extend(OPENING, self.shared_words, random);
        move |random| self.extend(&prefix, self.own_words, random)
    }

    fn extend(&self, start: &str, words: usize, random: &mut StdRng) -> String {
        let word = |_| [" ", self.vocabulary[random.random_range(..self.vocabulary.len())]];
        std::iter::once(start).chain((0..words).flat_map(word)).collect()
    }
}
