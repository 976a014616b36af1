// Package wire fits chunks to grpc-go: a codec that does not copy, a
// connection that writes straight from the caller's memory, and the settings
// that make both fast.
package wire

import (
	"sync"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

// codec lets loans, and messages that work on gRPC's buffers, encode
// themselves. It passes all others to protobuf. Both ways write the same bytes.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	switch m := v.(type) {
	case *Loan:
		return m.message, nil
	case interface {
		MarshalBuffers() (mem.BufferSlice, error)
	}:
		return m.MarshalBuffers()
	}
	return c.CodecV2.Marshal(v)
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	if m, ok := v.(interface{ UnmarshalBuffers(mem.BufferSlice) error }); ok {
		return m.UnmarshalBuffers(data)
	}
	return c.CodecV2.Unmarshal(data, v)
}

// UnmarshalBuffers decodes a chunk and keeps its buffers.
func (in *Incoming) UnmarshalBuffers(data mem.BufferSlice) error {
	for _, b := range data {
		in.Pieces = append(in.Pieces, b.ReadOnlyData())
	}
	if err := in.Decode(); err != nil {
		return err
	}
	data.Ref()
	in.buffers = append(in.buffers, data...)
	return nil
}

// An Incoming is a received chunk that still lies in gRPC's buffers.
type Incoming struct {
	chunk.Chunk
	buffers mem.BufferSlice
}

var incomings = sync.Pool{New: func() any { return new(Incoming) }}

// NewIncoming returns a value to pass to a stream's RecvMsg.
func NewIncoming() *Incoming { return incomings.Get().(*Incoming) }

// Free gives back the chunk and its buffers.
func (in *Incoming) Free() {
	in.buffers.Free()
	clear(in.buffers)
	clear(in.Pieces)
	in.buffers, in.Pieces, in.Call = in.buffers[:0], in.Pieces[:0], nil
	incomings.Put(in)
}
