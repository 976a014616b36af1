package ddp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/rankmesh/rankmesh/client"
)

// dealAll returns the shards of all ranks, in order.
func dealAll(s *Sampler, size int) (all []Shard) {
	for rank := range size {
		all = append(all, s.deal(rank, size)...)
	}
	slices.SortFunc(all, func(a, b Shard) int { return a.Index - b.Index })
	return all
}

func describe(shards []Shard) (text string) {
	for _, s := range shards {
		text += fmt.Sprint(s.Index, s.Samples, s.Rand.IntN(1000), ";")
	}
	return text
}

func TestEachPassHasEachSampleOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cfg := SamplerConfig{Samples: rapid.IntRange(1, 300).Draw(t, "samples"), Batch: rapid.IntRange(1, 40).Draw(t, "batch"), Seed: rapid.Uint64().Draw(t, "seed")}
		cfg.Shards = rapid.IntRange(0, cfg.Batch).Draw(t, "shards")
		s, err := NewSampler(cfg)
		if err != nil {
			t.Fatal(err)
		}
		for pass := range int64(2) {
			seen := make([]int, cfg.Samples)
			for s.Pass() == pass {
				shards := dealAll(s, rapid.IntRange(1, 9).Draw(t, "ranks"))
				for _, shard := range shards {
					for _, sample := range shard.Samples {
						seen[sample]++
					}
				}
				if w := Weights(shards); slices.Min(w) < 1 || slices.Max(w) > slices.Min(w)+1 {
					t.Fatalf("shards of sizes %v", w)
				}
				if cfg.Shards > 0 && describe(shards) != describe(dealAll(s, 1)) {
					t.Fatal("fixed shards depend on the ranks")
				}
				s.Advance()
			}
			if slices.Min(seen) != 1 || slices.Max(seen) != 1 {
				t.Fatalf("pass %d saw the samples %v times", pass, seen)
			}
		}
	})
}

func TestShuffleHasNoFavouritePlace(t *testing.T) {
	const n, keys = 10, 20000
	var counts [n][n]int
	for key := range uint64(keys) {
		for i := range n {
			counts[i][newShuffle(n, mix(key)).at(i)]++
		}
	}
	for i, row := range counts {
		if slices.Min(row[:]) < 0.9*keys/n || slices.Max(row[:]) > 1.1*keys/n {
			t.Errorf("place %d holds the samples %v times", i, row)
		}
	}
}

// A stored position is only as good as the order that it points into.
func TestStoredFormatAndOrderStayTheSame(t *testing.T) {
	const stored = "sampler\x01" + "\x0a\x00\x00\x00\x00\x00\x00\x00" + "\x05\x00\x00\x00\x00\x00\x00\x00" +
		"\x02\x00\x00\x00\x00\x00\x00\x00" + "\x07\x00\x00\x00\x00\x00\x00\x00" + "\x03\x00\x00\x00\x00\x00\x00\x00"
	s, _ := NewSampler(SamplerConfig{Samples: 10, Batch: 5, Shards: 2, Seed: 7})
	stream := strings.NewReader(stored + "model")
	if err := s.Load(stream); err != nil || s.Step() != 3 || stream.Len() != len("model") {
		t.Fatalf("loaded step %d and left %d bytes: %v", s.Step(), stream.Len(), err)
	}
	if got, want := describe(dealAll(s, 2)), "0 [4 2 3] 527;1 [0 9] 798;"; got != want {
		t.Errorf("dealt %s, want %s", got, want)
	}
	var saved bytes.Buffer
	if err := s.Save(&saved); err != nil || saved.String() != stored {
		t.Errorf("saved %q: %v", saved.String(), err)
	}

	for mention, bad := range map[string]string{
		"no sampler": strings.Repeat("x", 99),
		"format 2":   strings.Replace(stored, "\x01", "\x02", 1),
		"batch 6":    strings.Replace(stored, "\x05", "\x06", 1),
	} {
		if err := s.Load(strings.NewReader(bad)); !errors.Is(err, client.ErrInvalidArgument) || !strings.Contains(err.Error(), mention) {
			t.Errorf("got %v, want a mention of %q", err, mention)
		}
	}
	if err := s.Load(strings.NewReader(stored[:20])); !errors.Is(err, io.ErrUnexpectedEOF) || s.Step() != 3 {
		t.Errorf("a truncated position gives step %d and %v", s.Step(), err)
	}
}

func TestBadSamplersAreRefused(t *testing.T) {
	for _, cfg := range []SamplerConfig{{}, {Samples: 1}, {Samples: -1, Batch: 1}, {Samples: 9, Batch: 2, Shards: 3}, {Samples: 9, Batch: 2, Shards: -1}} {
		if _, err := NewSampler(cfg); !errors.Is(err, client.ErrInvalidArgument) {
			t.Errorf("%+v: %v", cfg, err)
		}
	}
}
