// Package wire fits chunks to grpc-go: a codec that does not copy, a
// connection that writes straight from the caller's memory and reads straight
// into it, and the settings that make both fast.
package wire

import (
	"errors"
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

// An Incoming is a received chunk. A small one still lies in gRPC's buffers, and
// a large one's payload where its [Inlet] put it.
type Incoming struct {
	chunk.Chunk
	inlet   *Inlet
	buffers mem.BufferSlice
	landing *landing
	call    []byte
}

var incomings = sync.Pool{New: func() any { return new(Incoming) }}

// NewIncoming returns a value to pass to RecvMsg on the inlet's stream.
func NewIncoming(inlet *Inlet) *Incoming {
	in := incomings.Get().(*Incoming)
	in.inlet = inlet
	return in
}

var errOutOfStep = errors.New("bad chunk: the stream is out of step with its connection")

// UnmarshalBuffers decodes a chunk without copying its payload.
func (in *Incoming) UnmarshalBuffers(data mem.BufferSlice) error {
	for _, b := range data {
		in.Pieces = append(in.Pieces, b.ReadOnlyData())
	}
	if err := in.Decode(); err != nil {
		return err
	}
	if in.landing = in.inlet.claim(in.Len); in.landing == nil {
		data.Ref()
		in.buffers = append(in.buffers, data...)
		return nil
	}
	if in.landing.size != in.Len {
		return errOutOfStep
	}
	in.call = append(in.call[:0], in.Call...)
	in.Call, in.Pieces = in.call, append(reset(in.Pieces), in.landing.pieces...)
	return nil
}

// Free gives back the chunk and its buffers.
func (in *Incoming) Free() {
	in.buffers.Free()
	if in.landing != nil {
		in.landing.free()
	}
	in.buffers, in.Pieces = reset(in.buffers), reset(in.Pieces)
	in.Call, in.inlet, in.landing = nil, nil, nil
	incomings.Put(in)
}
