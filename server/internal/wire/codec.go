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

// codec handles loans and incoming chunks itself, and passes all other
// messages to protobuf. Both write the same bytes.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if l, ok := v.(*Loan); ok {
		return l.message, nil
	}
	return c.CodecV2.Marshal(v)
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	in, ok := v.(*Incoming)
	if !ok {
		return c.CodecV2.Unmarshal(data, v)
	}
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
