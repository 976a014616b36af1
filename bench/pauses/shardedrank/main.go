//go:build linux

// Shardedrank is a rank of bench/pauses whose state is in shards, two copies of each.
package main

import (
	"io"

	"github.com/rankmesh/rankmesh/bench/pauses/internal/trainer"
	"github.com/rankmesh/rankmesh/client/elastic"
)

const count = 64

type state struct {
	trainer.Bytes // empty
	shards        map[int]trainer.Bytes
}

func (s state) InitShard(shard int) error {
	s.shards[shard] = trainer.NewBytes(trainer.Size() / count)
	return nil
}

func (s state) LoadShard(shard int, r io.Reader) error {
	s.shards[shard] = make(trainer.Bytes, trainer.Size()/count)
	return s.shards[shard].Load(r)
}

func (s state) SaveShard(shard int, w io.Writer) error { return s.shards[shard].Save(w) }
func (s state) DropShard(shard int)                    { delete(s.shards, shard) }

func main() {
	s := state{shards: map[int]trainer.Bytes{}}
	trainer.Run(s, func() int { return len(s.shards) * (trainer.Size() / count) }, elastic.Shards(count, 2))
}
