# Instructions of APX, AVX10.2 and other extensions that iced-x86 lacks, in each form that has its own length.
add r16, r17
mov r31, qword ptr [r16 + 8*r17 + 0x12345678]
movabs r20, 0x123456789abcdef0
add r18d, 0x12345678
add r18w, 0x1234
imul r16, r17
movzx r16d, byte ptr [r24]
lock cmpxchg qword ptr [r16], r17
push r16
pushp rax
push2 r16, r17
pop2 r17, r16
add r16, r17, r18
add r16, qword ptr [r17 + 0x100], 0x12345678
add r16w, r17w, 0x1234
add r16b, r17b, 0x12
add r16, r17, 1
{nf} sub rax, qword ptr [rip + 0x10]
{nf} neg rax
{nf} imul rax, rbx, 0x1234
shl r16, r17, 3
shld r16, r17, r18, 3
shld r16, r17, r18, cl
ccmpe {dfv=zf} rax, 0x12345678
ccmpe {dfv=zf} ax, 0x1234
ctestne {dfv=} eax, 0x12345678
ctestne {dfv=} al, 0x12
cfcmovb r16, qword ptr [r17]
setzune r16b
andn r16, r17, qword ptr [r18 + r19]
rorx r16, r17, 5
kmovq k1, r16
vmovdqu64 zmm0, zmmword ptr [r16 + r17 + 64]
vpshufd zmm0, zmmword ptr [r16], 1
vaddbf16 zmm0, zmm1, zmm2
vminmaxps zmm0, zmm1, zmmword ptr [rax + 0x1234], 3
vcvt2ps2phx zmm0, zmm1, zmm2
vcvttps2dqs zmm0, zmm1
vpdpbssd zmm0, zmm1, zmm2
vcomxsd xmm0, xmm1
vmpsadbw zmm0, zmm1, zmm2, 1
vmovrsb zmm0, zmmword ptr [rax]
tdpbf8ps tmm0, tmm1, tmm2
urdmsr rax, 0x12345678
movrs rax, qword ptr [rbx]
prefetchrst2 byte ptr [rax]
