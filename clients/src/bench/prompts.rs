//! Prompts of a given length in tokens, for a server whose tokenizer is unknown.
//!
//! A prompt is random words, since every server takes text. Each word is one token in the usual vocabularies. What the
//! words really cost, and what a chat template adds, is read from the usage of two warm-up requests.

use anyhow::Result;
use rand::RngExt;
use rand::rngs::StdRng;

use super::endpoint::Endpoint;
use super::settings::BenchSettings;

const WORDS: &str = "air art back bank bed bird blue boat body book box bread car case cat child city cold day dog \
    door east end eye face fact farm field fire fish food foot form game girl gold green group hand head heart high \
    hill home horse hour house ice idea iron key king lake land law leaf life light line list long man map mind \
    money moon name night north oil old page paper park part place plan point rain red river road rock room salt \
    school sea ship side sky small snow song sound south star state stone story sun table team time town train tree \
    voice wall warm water way week west white wind wood word work world year young";
/// Every prompt starts with this, so that each of its random words follows a space.
const OPENING: &str = "Words:";
const SHORT_WARMUP_WORDS: usize = 2;

pub struct Prompts {
    vocabulary: Vec<&'static str>,
    /// The words of the prefix that a run's prompts share.
    shared_words: usize,
    /// The words that follow the prefix, which differ in each prompt.
    own_words: usize,
}

impl Prompts {
    /// Finds how many words make a prompt of the wanted length. Its requests also warm the server up.
    pub async fn calibrate(
        endpoint: &Endpoint,
        settings: &BenchSettings,
        random: &mut StdRng,
    ) -> Result<Self> {
        let mut prompts = Self { vocabulary: WORDS.split(' ').collect(), shared_words: 0, own_words: 0 };
        let extra_words = (settings.input_tokens / 4).clamp(1, 256);
        let short = endpoint.warm_up(&prompts.extend(OPENING, SHORT_WARMUP_WORDS, random)).await?;
        let long =
            endpoint.warm_up(&prompts.extend(OPENING, SHORT_WARMUP_WORDS + extra_words, random)).await?;

        let mut tokens_per_word = 1.0;
        let mut overhead_tokens = 0.0;
        if let Some((short, long)) = short.usage.prompt_tokens.zip(long.usage.prompt_tokens) {
            tokens_per_word = (long.saturating_sub(short) as f64 / extra_words as f64).max(1.0);
            overhead_tokens = short as f64 - tokens_per_word * SHORT_WARMUP_WORDS as f64;
        } else {
            tracing::warn!("The server reports no usage, so a word of a prompt counts as a token");
        }
        if overhead_tokens >= settings.input_tokens as f64 {
            let shortest = overhead_tokens + tokens_per_word;
            tracing::warn!("No prompt for this server is shorter than {shortest:.0} tokens");
        }

        let words_for =
            |tokens: usize| ((tokens as f64 - overhead_tokens) / tokens_per_word).round() as usize;
        let all_words = words_for(settings.input_tokens).max(1);
        prompts.shared_words = words_for(settings.shared_tokens).min(all_words - 1);
        prompts.own_words = all_words - prompts.shared_words;
        Ok(prompts)
    }

    /// Returns a generator of one run's prompts. Each run has a prefix of its own, so it starts with a cold prefix cache.
    pub fn for_a_run(&self, random: &mut StdRng) -> impl Fn(&mut StdRng) -> String + use<'_> {
        let prefix = self.extend(OPENING, self.shared_words, random);
        move |random| self.extend(&prefix, self.own_words, random)
    }

    fn extend(&self, start: &str, words: usize, random: &mut StdRng) -> String {
        let mut text = start.to_owned();
        for _ in 0..words {
            text.push(' ');
            text += self.vocabulary[random.random_range(..self.vocabulary.len())];
        }
        text
    }
}
