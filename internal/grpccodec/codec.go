// Package grpccodec is the codec of all our gRPC calls. It is forced on them, and
// never looked up by name, since a program may register any codec as "proto".
package grpccodec

import (
	"fmt"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// Codec is protobuf. A message that has the methods MarshalBuffers or
// UnmarshalBuffers does that work itself, on gRPC's buffers, to save a copy.
type Codec struct{}

// Name implements encoding.CodecV2.
func (Codec) Name() string { return "proto" }

// Marshal implements encoding.CodecV2.
func (Codec) Marshal(v any) (mem.BufferSlice, error) {
	if m, ok := v.(interface {
		MarshalBuffers() (mem.BufferSlice, error)
	}); ok {
		return m.MarshalBuffers()
	}
	m, err := message(v)
	if err != nil {
		return nil, err
	}
	data, err := proto.Marshal(m)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

// Unmarshal implements encoding.CodecV2.
func (Codec) Unmarshal(data mem.BufferSlice, v any) error {
	if m, ok := v.(interface{ UnmarshalBuffers(mem.BufferSlice) error }); ok {
		return m.UnmarshalBuffers(data)
	}
	m, err := message(v)
	if err != nil {
		return err
	}
	whole := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer whole.Free()
	return proto.Unmarshal(whole.ReadOnlyData(), m)
}

// message accepts both generations of generated code, as gRPC's own codec does.
func message(v any) (proto.Message, error) {
	switch m := v.(type) {
	case proto.Message:
		return m, nil
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m), nil
	}
	return nil, fmt.Errorf("%T is not a protobuf message", v)
}
