// Fill the rows of a batch from regions of frames: convert, crop, resize, pad and normalise.
// Each step rounds to a byte where OpenCV's does, so that the two agree within one grey level.

enum Interpolation { LINEAR, CUBIC, NEAREST, CORNERS_ALIGNED, PILLOW_LINEAR, PILLOW_CUBIC };
enum Type { FLOAT32, FLOAT16, UINT8, INT8 };

struct Row {  // as regions.py packs it
    // The frame. Its channels are blue, green and red, or Y, U and V.
    unsigned long long first[3];  // each channel's first sample; 0 leaves the row as it is
    int pitch[3], step[3];        // bytes to the next sample below, and to the right
    int frame_width, frame_height;
    int is_yuv, black, luma, v_red, u_green, v_green, u_blue;  // the last five times 2^20
    // The region, and the place in the frame of its first pixel.
    int width, height;
    float x, y, cosine, sine;
    // The rectangle that it covers in the row, which may stick out.
    int left, top, scaled_width, scaled_height;
    int interpolation, is_rgb;
    float gain[3], offset[3], pad[3];
};

struct Colour {
    float level[3];  // blue, green, red
};

__device__ int clamped(int value, int highest) {
    return value < 0 ? 0 : value > highest ? highest : value;
}

__device__ Colour as_bytes(Colour colour) {
    for (int c = 0; c < 3; c++) colour.level[c] = clamped((int)floorf(colour.level[c] + 0.5f), 255);
    return colour;
}

__device__ void accumulate(Colour& sum, const Colour& colour, float weight) {
    for (int c = 0; c < 3; c++) sum.level[c] += weight * colour.level[c];
}

__device__ Colour frame_pixel(const Row& row, int x, int y) {
    int sample[3];
    for (int c = 0; c < 3; c++) {
        int shift = row.is_yuv && c;  // U and V have a sample for each 2 x 2 pixels
        long long offset = (long long)(y >> shift) * row.pitch[c];
        offset += (long long)(x >> shift) * row.step[c];
        sample[c] = *(const unsigned char*)(row.first[c] + offset);
    }
    if (row.is_yuv) {
        int luma = clamped(sample[0] - row.black, 255) * row.luma + (1 << 19);
        int u = sample[1] - 128, v = sample[2] - 128;
        sample[0] = clamped((luma + row.u_blue * u) >> 20, 255);
        sample[1] = clamped((luma - row.u_green * u - row.v_green * v) >> 20, 255);
        sample[2] = clamped((luma + row.v_red * v) >> 20, 255);
    }
    Colour colour = {{(float)sample[0], (float)sample[1], (float)sample[2]}};
    return colour;
}

// A region repeats its own edge. One that is turned may leave the frame, and is black there.
__device__ Colour region_pixel(const Row& row, int column, int line) {
    column = clamped(column, row.width - 1), line = clamped(line, row.height - 1);
    float x = row.x + row.cosine * column - row.sine * line;
    float y = row.y + row.sine * column + row.cosine * line;
    int left = (int)floorf(x), top = (int)floorf(y);
    Colour sum = {};
    for (int j = top; j <= top + (y > top); j++)
        for (int i = left; i <= left + (x > left); i++)
            if (i >= 0 && j >= 0 && i < row.frame_width && j < row.frame_height)
                accumulate(sum, frame_pixel(row, i, j), (1 - fabsf(x - i)) * (1 - fabsf(y - j)));
    return as_bytes(sum);
}

// Where a pixel of the scaled region lies in the region, along one axis.
__device__ float source_of(int place, int scaled, int size, int interpolation) {
    if (interpolation == NEAREST) return (float)floor(place * (1 / ((double)scaled / size)));
    if (interpolation == CORNERS_ALIGNED) return place * (size - 1.0f) / fmaxf(scaled - 1, 1);
    return ((place + 0.5f) * size - 0.5f * scaled) / scaled;
}

__device__ float weight_at(float distance, int interpolation) {
    float d = fabsf(distance);
    if (interpolation == PILLOW_CUBIC)
        return d <= 1 ? (1.5f * d - 2.5f) * d * d + 1 : ((2.5f - 0.5f * d) * d - 4) * d + 2;
    if (interpolation != CUBIC) return 1 - d;
    return d <= 1 ? (1.25f * d - 2.25f) * d * d + 1 : ((3.75f - 0.75f * d) * d - 6) * d + 3;
}

// OpenCV's bilinear filter for bytes has weights of 11 bits, and drops low bits between its passes.
// Its levels are an eighth lower on average, which is enough to move a detector's score.
__device__ Colour bilinear_pixel(const Row& row, float x, float y) {
    int left = (int)floorf(x), top = (int)floorf(y), sum[3] = {2, 2, 2};
    for (int j = top; j <= top + (y > top); j++) {
        Colour line = {};
        for (int i = left; i <= left + (x > left); i++)
            accumulate(line, region_pixel(row, i, j), rintf(2048 * weight_at(x - i, LINEAR)));
        int weight = (int)rintf(2048 * weight_at(y - j, LINEAR));
        for (int c = 0; c < 3; c++) sum[c] += weight * ((int)line.level[c] >> 4) >> 16;
    }
    Colour colour = {{(float)(sum[0] >> 2), (float)(sum[1] >> 2), (float)(sum[2] >> 2)}};
    return colour;
}

// The pixels along one axis that Pillow's filter covers. It widens as the image shrinks.
struct Taps {
    int first, end;
    float centre, narrowing, total;
};

__device__ float weight_of(const Taps& taps, int tap, int interpolation) {
    return weight_at((tap - taps.centre) * taps.narrowing, interpolation) / taps.total;
}

__device__ Taps taps_of(int place, int scaled, int size, int interpolation) {
    float widening = fmaxf((float)size / scaled, 1);
    float centre = source_of(place, scaled, size, interpolation);
    float reach = widening * (interpolation == PILLOW_CUBIC ? 2 : 1);
    int first = (int)floorf(centre - reach) + 1, end = (int)floorf(centre + reach) + 1;
    Taps taps = {clamped(first, size), clamped(end, size), centre, 1 / widening, 1};
    float total = 0;
    for (int tap = taps.first; tap < taps.end; tap++) total += weight_of(taps, tap, interpolation);
    taps.total = total;
    return taps;
}

// Pillow filters along the lines first, and rounds to bytes between its two passes.
__device__ Colour antialiased_pixel(const Row& row, int column, int line) {
    Taps across = taps_of(column, row.scaled_width, row.width, row.interpolation);
    Taps down = taps_of(line, row.scaled_height, row.height, row.interpolation);
    Colour sum = {};
    for (int j = down.first; j < down.end; j++) {
        Colour part = {};
        for (int i = across.first; i < across.end; i++)
            accumulate(part, region_pixel(row, i, j), weight_of(across, i, row.interpolation));
        accumulate(sum, as_bytes(part), weight_of(down, j, row.interpolation));
    }
    return as_bytes(sum);
}

__device__ Colour scaled_pixel(const Row& row, int column, int line) {
    if (row.interpolation >= PILLOW_LINEAR) return antialiased_pixel(row, column, line);
    float x = source_of(column, row.scaled_width, row.width, row.interpolation);
    float y = source_of(line, row.scaled_height, row.height, row.interpolation);
    if (row.interpolation == LINEAR) return bilinear_pixel(row, x, y);
    int left = (int)floorf(x), top = (int)floorf(y), reach = row.interpolation == CUBIC;
    Colour sum = {};
    for (int j = top - reach; j <= top + reach + (y > top); j++)
        for (int i = left - reach; i <= left + reach + (x > left); i++) {
            float weight = weight_at(x - i, row.interpolation);
            accumulate(sum, region_pixel(row, i, j), weight * weight_at(y - j, row.interpolation));
        }
    return as_bytes(sum);
}

// NVRTC has no cuda_fp16.h unless the whole toolkit is installed.
__device__ unsigned short as_half(float value) {
    unsigned bits = __float_as_uint(value * 1.92592994e-34f);  // 2^-112 moves the exponent's bias
    unsigned magnitude = bits & 0x7fffffff;
    return (bits >> 16 & 0x8000) | (magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

extern "C" __global__ void fill_rows(
    const Row* rows, void* batch, int width, int height, int channels, int channels_last, int type
) {
    const Row& row = rows[blockIdx.z];
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height || !row.first[0]) return;

    int column = x - row.left, line = y - row.top;
    bool is_inside = column >= 0 && column < row.scaled_width;
    is_inside &= line >= 0 && line < row.scaled_height;
    Colour colour = {};
    if (is_inside) colour = scaled_pixel(row, column, line);
    const float* level = colour.level;
    float grey = floorf((3735 * level[0] + 19235 * level[1] + 9798 * level[2] + 16384) / 32768);

    for (int c = 0; c < channels; c++) {
        float byte = channels == 1 ? grey : level[row.is_rgb ? 2 - c : c];
        float value = is_inside ? byte * row.gain[c] + row.offset[c] : row.pad[c];
        int place = channels_last ? (y * width + x) * channels + c : (c * height + y) * width + x;
        place += blockIdx.z * channels * height * width;  // no tensor has 2^31 elements
        if (type == FLOAT32) ((float*)batch)[place] = value;
        else if (type == FLOAT16) ((unsigned short*)batch)[place] = as_half(value);
        else ((unsigned char*)batch)[place] = (unsigned char)(int)value;
    }
}
